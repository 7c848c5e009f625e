"""`tpu-grpo export`."""

import argparse
import os

from tpu_grpo.commands import step_option
from tpu_grpo.system import terminal

SUMMARY = "Write a run's weights as a Hugging Face folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the run, the target and what to export."""
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("words", nargs="*", metavar="key=value", help="such as model.name=PATH, if the base has moved")
    step_option.add_to(parser)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32, which is exact"
    )
    parser.add_argument("--adapters", action="store_true", help="write a LoRA run's adapters alone, for PEFT and vLLM")


def run(arguments: argparse.Namespace) -> None:
    """Exports on the CPU: a chip cannot hold a large model whole, and a live run may have the TPU."""
    from tpu_grpo.runs.folder import RunFolder

    config = RunFolder(arguments.run).config([*arguments.words, f"run.dir={arguments.run}"])
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX reads it on import
    from tpu_grpo.trainer.grpo_trainer import GRPOTrainer

    trainer = GRPOTrainer(config)
    step = trainer.export(arguments.out, step=arguments.step, dtype=arguments.dtype, adapters=arguments.adapters)
    terminal.say(f"Exported step {step} to {arguments.out}.")
