"""`tpu-grpo train`."""

import argparse

from tpu_grpo.commands import config_words
from tpu_grpo.system import terminal

SUMMARY = "Train, or resume the run in run.dir."

add_arguments = config_words.add_to


def run(arguments: argparse.Namespace) -> None:
    """Trains, and says where the report is."""
    config = config_words.read(arguments.words)
    from tpu_grpo.trainer.grpo_trainer import GRPOTrainer

    report = GRPOTrainer(config).train()
    terminal.say(f"Finished. The report is {report}")
