"""`tpu-grpo report`."""

import argparse

from tpu_grpo.system import terminal

SUMMARY = "Write a run's report.html, or compare several runs on one page."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the run folders."""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="with several, the first gets their comparison.html")


def run(arguments: argparse.Namespace) -> None:
    """Writes the page, and says where."""
    from tpu_grpo.runs.folder import RunFolder
    from tpu_grpo.runs.pages.overlay import Overlay
    from tpu_grpo.runs.pages.report import write_report

    folders = [RunFolder(path) for path in arguments.runs]
    if len(folders) == 1:
        terminal.say(f"Wrote {write_report(folders[0])}.")
        return
    overlay, path = Overlay(folders), folders[0].path / "comparison.html"
    overlay.write(path)
    lines = [f"{key}: {' | '.join(values)}" for key, values in overlay.differences().items()]
    terminal.say("\n".join([*lines, *overlay.verdicts(), f"Wrote {path}."]))
