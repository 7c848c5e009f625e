"""`tpu-grpo report`."""

import argparse

from tpu_grpo.system import terminal

SUMMARY = "Write a run's report.html."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the run folder."""
    parser.add_argument("run", metavar="RUN")


def run(arguments: argparse.Namespace) -> None:
    """Writes the report, and says where."""
    from tpu_grpo.runs.folder import RunFolder
    from tpu_grpo.runs.report import write_report

    terminal.say(f"Wrote {write_report(RunFolder(arguments.run))}.")
