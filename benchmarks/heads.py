"""vllm-tpu's sampling head and ours, each as one program from a pass's logits to the tokens and their logprobs."""

import statistics
import timeit
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from benchmarks import hlo_cost
from benchmarks.workload import QWEN3_1P7B
from tpu_grpo.rollout.vllm import install

install.load()

from tpu_inference.layers.common.sharding import MESH_AXIS_NAMES  # noqa: E402

from tpu_grpo.preflight.head import Heads  # noqa: E402

TEMPERATURE = 0.9


def engine_mesh(devices: Sequence[Any], tp: int) -> Mesh:
    """Replicas of `tp` chips, with every axis name that vllm-tpu uses."""
    sizes = [{"data": -1, "model": tp}.get(name, 1) for name in MESH_AXIS_NAMES]
    return Mesh(np.reshape(devices, sizes), MESH_AXIS_NAMES)


def programs(mesh: Mesh, lanes: int) -> dict[str, tuple[Any, Any]]:
    """Each head compiled for `lanes` a replica of vLLM's mesh, with the settings that it takes after the logits."""
    heads = _heads(mesh, lanes)
    sides = {"stock": (heads.stock, heads.for_stock(TEMPERATURE)), "ours": (heads.ours, heads.for_ours(TEMPERATURE))}
    with jax.set_mesh(mesh):
        logits = heads.random_logits.eval_shape()
        return {side: (head.lower(logits, settings).compile(), settings) for side, (head, settings) in sides.items()}


def _heads(mesh: Mesh, lanes: int) -> Heads:
    return Heads(mesh, lanes * mesh.shape["data"], QWEN3_1P7B["vocab_size"])


def moved_bytes(program: Any) -> dict[str, float]:
    """By one chip, for one token of every lane. On a ring a chip receives as much as it sends."""
    cost = hlo_cost.program_cost(program.as_text())
    return {"bytes_received": cost.sent_bytes, "bytes_read": cost.read_bytes}


def compare(mesh: Mesh, lanes: int, repeats: int) -> dict[str, dict[str, float]]:
    """Each head's bytes, its median time, and the largest error of its logprobs."""
    logits = _heads(mesh, lanes).random_logits()
    expected = jax.nn.log_softmax(logits / TEMPERATURE)

    def measure(program: Any, settings: Any) -> dict[str, float]:
        tokens, found = program(logits, settings)
        error = jnp.abs(found.logprobs[:, 0] - expected[np.arange(len(tokens)), tokens]).max().item()
        seconds = timeit.repeat(lambda: jax.block_until_ready(program(logits, settings)), number=1, repeat=repeats)
        return moved_bytes(program) | {"seconds": statistics.median(seconds), "logprob_error": error}

    return {side: measure(*each) for side, each in programs(mesh, lanes).items()}
