"""Lowers a config's update for a TPU and counts its work. It needs no TPU and no libtpu.

Lowering runs Pallas's checks and builds each kernel. It does not run the TPU's compiler, so it says nothing of time,
layouts, or whether the kernels' own memory or the chip's overflows.
"""

import argparse
import collections
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import pallas
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh

from benchmarks import hlo_cost, hlo_text
from tpu_grpo.commands import config_words
from tpu_grpo.config.schema import Config
from tpu_grpo.deploy.compiler import AbstractUpdate
from tpu_grpo.models import sharding
from tpu_grpo.models.pieces import CHUNK_TOKENS, chunk_size
from tpu_grpo.system import devices, quiet
from tpu_grpo.system.hardware import GIB, Slice, find_slice
from tpu_grpo.trainer.inputs.loading import configured_model


class OnAChip(NamedTuple):
    """One chip's share of a micro-batch in which every token is scored, in bytes."""

    largest_array: float
    sent: float
    cpu_temporaries: int  # by XLA:CPU, so they show growth and are not a TPU's


def tpu_mesh(target: Slice, tp: int = 1) -> AbstractMesh:
    """A mesh with no devices, for which the package and Pallas take their TPU branches."""
    chip = AbstractDevice(target.chip.kind, num_cores=1, platform="tpu")
    return AbstractMesh((target.chips // tp, tp), (sharding.FSDP, sharding.TP), abstract_device=chip)


def tpu_update(config: Config, target: Slice) -> AbstractUpdate:
    """The trainer's own programs, as they are on this slice."""
    mesh: Any = tpu_mesh(target, config.mesh.tp)
    return AbstractUpdate(config, configured_model(config)[0], mesh)


def lower(program: jax.stages.Traced) -> collections.Counter[str]:
    """Lowers the program for a TPU, which raises if it cannot be. Returns how often each kernel stands in it."""
    text = program.lower(lowering_platforms=("tpu",)).as_text()
    return collections.Counter(re.findall(r'kernel_name = "([^"]+)"', text))


def product_flops(update: AbstractUpdate, chips: int) -> float:
    """Of one chip's matrix products outside kernels, in a micro-batch in which every token is scored."""
    return sum(_flops(update.accumulate().jaxpr, _chunks(update), chips)) / chips


def on_a_chip(config: Config) -> OnAChip:
    """Splits the TPU's program over all of this host's simulated devices, with each kernel as a call to nothing."""

    def no_kernel(_kernel: Any, out_shape: Any, **_options: Any) -> Any:
        return lambda *arrays: jax.pure_callback(print, out_shape, *arrays)

    mesh = sharding.make_mesh(jax.devices(), config.mesh.tp)
    jax.clear_caches()  # splash attention is jitted, so a trace with its real kernels may be there
    try:
        with (
            mock.patch.object(sharding, "platform", lambda _: "tpu"),
            mock.patch.object(pallas, "pallas_call", no_kernel),
        ):
            update = AbstractUpdate(config, configured_model(config)[0], mesh)
            lowered = update.accumulate().lower()
    finally:
        jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
        # The text is read right after partitioning: the CPU's later passes widen bfloat16 to float32.
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning", "xla_dump_compact_gte": False}
        compiled: Any = lowered.compile(dump)
        text = next(Path(folder).glob("*after_spmd-partitioning*.txt")).read_text()
    computations = hlo_text.parse(text).computations.values()
    arrays = [each for part in computations for each in part.instructions.values() if not each.shape.startswith("(")]
    sent = hlo_cost.program_cost(text, _chunks(update)).sent_bytes
    return OnAChip(max(each.bytes() for each in arrays), sent, compiled.memory_analysis().temp_size_in_bytes)


def _chunks(update: AbstractUpdate) -> int:
    """How often the head's loop runs. It is the only one whose count is not in the program."""
    return update.packs.tokens // chunk_size(update.packs.tokens, CHUNK_TOKENS)


def _flops(jaxpr: Any, chunks: int, chips: int) -> Iterator[int]:
    """Of each product, on all chips together."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general":
            summed_axes = equation.params["dimension_numbers"][0][0]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed_axes)
            yield 2 * terms * equation.outvars[0].aval.size
        elif name != "pallas_call":
            runs = {"scan": equation.params.get("length"), "while": chunks, "shard_map": chips}.get(name, 1)
            yield from (runs * sum(_flops(inner, chunks, chips)) for inner in jaxprs_in_params(equation.params))


def main() -> None:
    """Prints the figures of one config."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lowering", description=__doc__)
    config_words.add_to(parser)
    parser.add_argument("--slice", default="v5e-8", help="such as v5e-8 (the default) or v6e-4")
    arguments = parser.parse_args()
    config, target = config_words.read(arguments.words), find_slice(arguments.slice)
    quiet.quiet_libraries(verbose=False)
    jax.config.update("jax_platforms", "cpu")
    devices.configure_jax(target.chips, config.model.dtype)
    update, chip = tpu_update(config, target), on_a_chip(config)
    print(f"Packs: {update.packs}\nKernels: {', '.join(lower(update.accumulate()))}")
    print(f"Products outside kernels: {product_flops(update, target.chips) / 1e12:.1f} TFLOP a chip")
    print(f"Sent, at most: {chip.sent / 1e9:.1f} GB a chip\nLargest array: {chip.largest_array / GIB:.2f} GiB")
    print(f"XLA:CPU's temporaries, which are not a TPU's: {chip.cpu_temporaries / GIB:.2f} GiB a chip")


if __name__ == "__main__":
    main()
