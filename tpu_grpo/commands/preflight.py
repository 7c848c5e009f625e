"""`tpu-grpo preflight`."""

import argparse
import contextlib
import sys

from tpu_grpo.commands import config_words
from tpu_grpo.errors import InputError
from tpu_grpo.system import terminal

SUMMARY = "Check the kernels, the sampler, the sync and the run folder on these devices, and measure a step."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the config and where the JSON goes."""
    config_words.add_to(parser)
    parser.add_argument("--json", metavar="FILE", help="also write all that it found, to a file or with - to stdout")


def run(arguments: argparse.Namespace) -> None:
    """Prints each check as it ends, and fails unless all pass. The JSON is written however it ends."""
    config, target = config_words.read(arguments.words), arguments.json
    from tpu_grpo.preflight.findings import Findings
    from tpu_grpo.preflight.sequence import run_checks
    from tpu_grpo.runs import storage

    path = storage.locate(target) if target and target != "-" else None
    if path:
        storage.check_writable(path.parent)
        if path.is_dir():
            raise InputError(f"--json needs a file's name, and {path} is a folder.")
    findings = Findings(config)
    try:
        with contextlib.redirect_stdout(sys.stderr) if target == "-" else contextlib.nullcontext():
            run_checks(config, findings)
            findings.raise_if_failed()
            terminal.say("All is well.")
    finally:
        if terminal.console.quiet:  # one of several hosts, whose leader writes
            pass
        elif path:
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_whole(path, findings.as_json() + "\n")
        elif target:
            print(findings.as_json(), flush=True)
