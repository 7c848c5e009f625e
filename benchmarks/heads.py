"""vllm-tpu's sampling head and ours, each as one program from a pass's logits to the tokens and their logprobs."""

import statistics
import timeit
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import hlo_cost
from benchmarks.workload import QWEN3_1P7B
from tpu_grpo.rollout.vllm import install
from tpu_grpo.rollout.vllm.head import Draws

install.load()

from tpu_inference.layers.common.sharding import MESH_AXIS_NAMES  # noqa: E402
from tpu_inference.layers.jax.sample import sampling  # noqa: E402
from tpu_inference.layers.jax.sample.sampling_metadata import TPUSupportedSamplingMetadata  # noqa: E402

from tpu_grpo.rollout.vllm import runner  # noqa: E402

TEMPERATURE = 0.9


def engine_mesh(devices: Sequence[Any], tp: int) -> Mesh:
    """Replicas of `tp` chips, with every axis name that vllm-tpu uses."""
    sizes = [{"data": -1, "model": tp}.get(name, 1) for name in MESH_AXIS_NAMES]
    return Mesh(np.reshape(devices, sizes), MESH_AXIS_NAMES)


def programs(mesh: Mesh, lanes: int) -> dict[str, tuple[Any, Any]]:
    """Each head compiled for `lanes` a replica of vLLM's mesh, with the settings that it takes after the logits."""
    sharding = runner.logits_sharding(mesh)
    lanes *= mesh.shape["data"]

    def stock(logits: jax.Array, metadata: Any) -> Any:
        tokens, cut = sampling.sample(jax.random.key(0), mesh, logits, metadata, allow_distributed_sampling=False)
        return tokens, sampling.compute_and_gather_logprobs(cut, tokens, 1)

    def ours(logits: jax.Array, batch: runner.Batch) -> Any:
        return runner.sample(None, mesh, logits, batch)

    temperature, zeros = np.full(lanes, TEMPERATURE, np.float32), np.zeros(lanes, np.int32)
    off = {"top_k": zeros, "top_p": np.ones(lanes, np.float32)}
    settings = {
        stock: TPUSupportedSamplingMetadata(temperature, **off, do_sampling=True, logprobs=True),
        ours: runner.Batch(Draws(np.arange(2 * lanes, dtype=np.uint32).reshape(lanes, 2), zeros, temperature)),
    }
    logits = jax.ShapeDtypeStruct((lanes, QWEN3_1P7B["vocab_size"]), jnp.float32, sharding=sharding)
    found = {}
    with jax.set_mesh(mesh):
        for head, values in settings.items():
            placed = jax.device_put(values, NamedSharding(mesh, PartitionSpec("data")))
            found[head.__name__] = jax.jit(head).lower(logits, placed).compile(), placed
    return found


def moved_bytes(program: Any) -> dict[str, float]:
    """By one chip, for one token of every lane. On a ring a chip receives as much as it sends."""
    cost = hlo_cost.program_cost(program.as_text())
    return {"bytes_received": cost.sent_bytes, "bytes_read": cost.read_bytes}


def compare(mesh: Mesh, lanes: int, repeats: int) -> dict[str, dict[str, float]]:
    """Each head's bytes, its median time, and the largest error of its logprobs."""
    shape, sharding = (lanes * mesh.shape["data"], QWEN3_1P7B["vocab_size"]), runner.logits_sharding(mesh)
    logits = jax.jit(lambda: 3 * jax.random.normal(jax.random.key(0), shape), out_shardings=sharding)()
    expected = jax.nn.log_softmax(logits / TEMPERATURE)

    def measure(program: Any, settings: Any) -> dict[str, float]:
        tokens, found = program(logits, settings)
        error = jnp.abs(found.logprobs[:, 0] - expected[np.arange(len(tokens)), tokens]).max().item()
        seconds = timeit.repeat(lambda: jax.block_until_ready(program(logits, settings)), number=1, repeat=repeats)
        return moved_bytes(program) | {"seconds": statistics.median(seconds), "logprob_error": error}

    return {side: measure(*each) for side, each in programs(mesh, lanes).items()}
