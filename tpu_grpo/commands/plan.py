"""`tpu-grpo plan`."""

import argparse

from tpu_grpo.commands import config_words
from tpu_grpo.errors import InputError
from tpu_grpo.system import extras, terminal
from tpu_grpo.system.hardware import find_slice

SUMMARY = "Show the HBM that a run needs on a TPU slice, without a TPU or the weights."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the config and the slice."""
    config_words.add_to(parser)
    parser.add_argument("--slice", default="v5e-8", help="such as v5e-8 (the default) or v6e-16")
    parser.add_argument("--quick", action="store_true", help="answer by arithmetic, without the TPU compiler")


def run(arguments: argparse.Namespace) -> None:
    """Prints the memory plan, and fails if the run does not fit."""
    config, target = config_words.read(arguments.words), find_slice(arguments.slice)
    if config.model.maxtext:
        raise InputError("plan knows the memory of our own models only. Remove model.maxtext for a rough guide.")
    from tpu_grpo.deploy import plan
    from tpu_grpo.trainer.inputs.loading import configured_model

    architecture, _ = configured_model(config)
    memory = plan.estimate(config, architecture, target)
    if arguments.quick:
        terminal.say("These figures are arithmetic, which the TPU compiler has not checked.")
    elif not extras.has_libtpu():
        terminal.say(
            "These figures are arithmetic, since libtpu, which has the TPU compiler, is not installed. "
            f"On x86-64 Linux this adds it:\n  {extras.libtpu_command()}"
        )
    else:
        from tpu_grpo.system import devices

        devices.stay_offline()
        terminal.say(f"Compiling the update for {target.name}, which can take minutes (--quick skips this).")
        memory = plan.compiled(config, architecture, target)
    terminal.say(plan.describe(config, architecture, target, memory))
    if not memory.fits:
        raise InputError(f"This config does not fit {target.name}.")
