"""The `--step` of the commands that open a checkpoint."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
    """Declares it, as `arguments.step`."""
    parser.add_argument("--step", type=_step, metavar="N|best", help="default: the last checkpoint")


def _step(text: str) -> int | str:
    try:
        return text if text == "best" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a step's number or `best`, not {text!r}") from None
