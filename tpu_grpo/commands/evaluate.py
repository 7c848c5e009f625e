"""`tpu-grpo eval`."""

import argparse

from tpu_grpo.commands import config_words

SUMMARY = "Evaluate the base model and the last checkpoint on held-out tasks. CONFIG may be a run folder."

add_arguments = config_words.add_to


def run(arguments: argparse.Namespace) -> None:
    """Prints both evaluations and the verdict."""
    from tpu_grpo.runs.folder import RunFolder

    words = arguments.words
    folder = RunFolder(words[0]) if words else None
    if folder and folder.holds_run():
        config = folder.config(words[1:])
    else:
        config = config_words.read(words)
        folder = RunFolder(config.run.dir)
    from tpu_grpo.trainer import api

    api.evaluate(config, folder)
