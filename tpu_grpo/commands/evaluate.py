"""`tpu-grpo eval`."""

import argparse

from tpu_grpo.commands import config_words, step_option

SUMMARY = "Evaluate the base model and a checkpoint on held-out tasks. CONFIG may be a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the config and the checkpoint."""
    config_words.add_to(parser)
    step_option.add_to(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the evaluations and their verdicts, and saves them in the run's folder."""
    from tpu_grpo.runs.folder import RunFolder

    words = arguments.words
    folder = RunFolder(words[0]) if words else None
    if folder and folder.holds_run():
        config = folder.config([*words[1:], f"run.dir={words[0]}"])
    else:
        config = config_words.read(words)
    from tpu_grpo.trainer.grpo_trainer import GRPOTrainer

    GRPOTrainer(config).evaluate(arguments.step)
