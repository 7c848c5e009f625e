"""`tpu-grpo preflight`."""

import argparse
import contextlib

from tpu_grpo.commands import config_words
from tpu_grpo.errors import InputError
from tpu_grpo.system import quiet, terminal
from tpu_grpo.system.signals import StopSignals

SUMMARY = "Check the kernels, the sampler, the sync and the run folder on these devices, and measure a step."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the config and where the JSON goes."""
    config_words.add_to(parser)
    parser.add_argument("--json", metavar="FILE", help="also write all that it found, to a file or with - to stdout")


def run(arguments: argparse.Namespace) -> None:
    """Prints each check as it ends, and fails unless all pass."""
    config, target = config_words.read(arguments.words), arguments.json
    from tpu_grpo.preflight.findings import Findings
    from tpu_grpo.preflight.sequence import run_checks
    from tpu_grpo.runs import storage

    path = storage.locate(target) if target and target != "-" else None
    if path:
        storage.check_writable(path.parent)
        if path.is_dir():
            raise InputError(f"--json needs a file's name, and {path} is a folder.")
        path.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        """After each check, since a hang or a crash in the next would leave no chance."""
        if path and not terminal.console.quiet:  # of several hosts, the leader writes
            storage.write_whole(path, findings.as_json() + "\n")

    findings = Findings(config, after_each=save)
    try:
        with StopSignals(), quiet.output_to_errors() if target == "-" else contextlib.nullcontext():
            run_checks(config, findings)
            findings.raise_if_failed()
            terminal.say("All is well.")
    finally:
        save()
        if target == "-" and not terminal.console.quiet:
            print(findings.as_json(), flush=True)
