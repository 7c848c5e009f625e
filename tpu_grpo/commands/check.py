"""`tpu-grpo check`."""

import argparse

from tpu_grpo.commands import config_words
from tpu_grpo.system import terminal

SUMMARY = "Validate the config, every data row and the rewards, without loading weights."

add_arguments = config_words.add_to


def run(arguments: argparse.Namespace) -> None:
    """Prints what the check finds."""
    config = config_words.read(arguments.words)
    from tpu_grpo.trainer.check import check

    check(config)
    terminal.say("The config, the data and the rewards are usable.")
