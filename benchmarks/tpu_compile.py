"""Compiles Qwen3-1.7B's update for a v5e-8, ours and stock Tunix's. It needs libtpu, and no TPU."""

import argparse
import dataclasses
import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from tpu_grpo.system import quiet
from tpu_grpo.system.devices import stay_offline

PROMPT_CAP, COMPLETION_CAP, STOCK_CHUNK = 256, 768, 128
CASES = ("ours_short", "stock_capped", "stock_trimmed", "ours_full_length")
"""Stock pads every row to the caps, so `stock_capped` is also its program for full-length rows."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tpu_compile", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    arguments = parser.parse_args()
    quiet.quiet_libraries(verbose=False)
    stay_offline()
    from benchmarks.workload import QWEN3_1P7B

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_1P7B | {"num_hidden_layers": arguments.layers}))
        for case in arguments.only:
            results[case] = measure(case, folder)
            print(case, results[case], file=sys.stderr)
    print(json.dumps(results, indent=2))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


def measure(case: str, folder: str) -> dict[str, Any]:
    """64 sequences in one micro-batch, in bfloat16 with remat."""
    from benchmarks.workload import make_workload
    from tpu_grpo.config.loading import load_config
    from tpu_grpo.deploy import compiler
    from tpu_grpo.deploy.hardware import GIB, find_slice
    from tpu_grpo.trainer.inputs import configured_model

    settings = [f"model.name={folder}", "model.dtype=bfloat16", "model.remat=true"]
    settings += [f"rollout.max_prompt_tokens={PROMPT_CAP}", f"rollout.max_completion_tokens={COMPLETION_CAP}"]
    architecture, _ = configured_model(load_config(None, settings))
    devices, load = compiler.slice_devices(find_slice("v5e-8")), make_workload("short", groups=8)
    if case == "ours_full_length":
        prompts = [(prompt * 3)[:PROMPT_CAP] for prompt in load.prompts]
        load = dataclasses.replace(load, prompts=prompts, lengths=[COMPLETION_CAP] * len(prompts))
    if case.startswith("ours"):
        rows = _one_micro_batch(load, len(devices))
        config = load_config(None, [*settings, f"train.row_tokens={rows.tokens.shape[1]}"])
        program = compiler.AbstractUpdate(config, architecture, devices).accumulate()
        shape, flops = rows.tokens.shape, _our_flops(architecture, rows)
    else:
        trimmed = load.prompt_width, load.completion_width
        widths = (PROMPT_CAP, COMPLETION_CAP) if case == "stock_capped" else trimmed
        program = _stock_program(architecture, devices, len(load.prompts), *widths)
        shape = (len(load.prompts), sum(widths))
        # Its chunks of logits are made twice, once for the loss and once for the gradient.
        projected = shape[0] * -(-widths[1] // STOCK_CHUNK) * STOCK_CHUNK
        flops = _flops(architecture, shape[0] * shape[1], shape[0] * shape[1] ** 2, 4 * projected)
    return {
        "rows": shape[0],
        "row_tokens": shape[1],
        "temporary_gib_a_chip": round(compiler.temporary_bytes(program) / GIB, 2),
        "tflop_a_chip": round(flops / len(devices) / 1e12, 1),
    }


def _one_micro_batch(load: Any, shards: int) -> Any:
    """In the shortest rows that hold it."""
    import numpy as np

    from tpu_grpo.records import Trajectory
    from tpu_grpo.update.packing import pack

    random = np.random.default_rng(0)
    pairs = zip(load.prompts, load.lengths, strict=True)
    episodes = [[Trajectory.single_turn(prompt, random.integers(1, 49_152, length))] for prompt, length in pairs]
    packings = (pack(episodes, size, shards) for size in itertools.count(PROMPT_CAP + COMPLETION_CAP, 256))
    return next(batches[0] for batches in packings if len(batches) == 1)


def _flops(a: Any, tokens: int, attended_pairs: int, head_passes: int) -> float:
    """Of the matrix products. The compiler's own count leaves out loops and kernels, so it cannot compare the two.

    A layer runs forward, again for remat, and backward at twice the cost.
    """
    weights = a.embed_dim * (2 * (a.num_heads + a.num_kv_heads) * a.head_dim + 3 * a.hidden_dim)
    layer = 2 * weights * tokens + 4 * a.num_heads * a.head_dim * attended_pairs
    return 4 * a.num_layers * layer + 2 * a.embed_dim * a.vocab_size * head_passes


def _our_flops(architecture: Any, rows: Any) -> float:
    import math

    import numpy as np

    from tpu_grpo.models.attention import SPLASH_BLOCK
    from tpu_grpo.trainer.build import CHUNK_TOKENS

    count, size = rows.tokens.shape
    block, chunk = math.gcd(size, SPLASH_BLOCK), math.gcd(size, CHUNK_TOKENS)
    starts = np.arange(0, size, block)
    reach = rows.end.reshape(count, -1, block).max(axis=2)
    visited = int(((starts <= starts[:, None]) & (starts[:, None] < reach[:, None])).sum())
    projected = count * -(-int((rows.episode >= 0).sum(axis=1).max()) // chunk) * chunk
    # Splash attention's backward pass takes 7 products where dense attention's takes 4: 11 in all, against 8.
    return _flops(architecture, count * size, visited * block**2 * 11 // 8, 3 * projected)


def _stock_program(architecture: Any, devices: Sequence[Any], rows: int, prompt: int, completion: int) -> Any:
    import jax
    import jax.numpy as jnp
    from flax import nnx
    from jax.sharding import NamedSharding, PartitionSpec
    from tunix.models.qwen3 import model as qwen3

    from benchmarks.stock import stock_example, stock_loss
    from tpu_grpo.models import sharding
    from tpu_grpo.models.loading import abstract_model

    mesh = sharding.make_mesh(devices)
    graph, params = nnx.split(abstract_model(architecture, mesh))
    loss, by_row = stock_loss(graph, STOCK_CHUNK), NamedSharding(mesh, PartitionSpec(sharding.FSDP))
    shapes = [((rows, prompt), jnp.int32), ((rows, completion), jnp.int32), ((rows,), jnp.float32)]
    gradient = jax.jit(
        lambda params, *batch: jax.grad(loss)(params, stock_example(*batch)),
        out_shardings=jax.tree.map(lambda x: x.sharding, params),
    )
    # Tunix drops its sharding constraints when the host's default device is a CPU. A TPU host would keep them.
    with mock.patch.object(qwen3, "shard", lambda x, axes: sharding.constrain(x, mesh, *axes)):
        return gradient.lower(params, *(jax.ShapeDtypeStruct(*each, sharding=by_row) for each in shapes))


if __name__ == "__main__":
    main()
