"""`tpu-grpo translate`."""

import argparse

from tpu_grpo.system import terminal

SUMMARY = "Print a MaxText RL config, or its flags, as one of ours."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares MaxText's own words."""
    parser.add_argument("words", nargs="+", metavar="[RL.yml] key=value", help="what you give MaxText's train_rl")


def run(arguments: argparse.Namespace) -> None:
    """Prints the translation, and warns of what it leaves out."""
    from tpu_grpo.config.maxtext_flags import translate

    text, left_out = translate(arguments.words)
    print(text, end="")
    if left_out:
        terminal.warn(f"MaxText settings with no counterpart: {len(left_out)}. They are listed at the top.")
