"""Our sampling head beside vllm-tpu's own: whether they agree, and how long each takes. It imports vLLM."""

import statistics
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.layers.jax.sample import sampling
from tpu_inference.layers.jax.sample.sampling_metadata import TPUSupportedSamplingMetadata

from tpu_grpo.errors import RunError
from tpu_grpo.models.sharding import ceil_div
from tpu_grpo.preflight.findings import Check
from tpu_grpo.rollout.vllm import runner
from tpu_grpo.rollout.vllm.head import Draws

_LOGPROB_LIMIT = 1e-3
_DRAWS, _DEVIATIONS_LIMIT = 2048, 6  # by chance, a mean strays that far about once in a billion times
_REPEATS = 5


class Heads:
    """Both heads on the engine's mesh, each as one program from a pass's logits to the tokens and their logprobs."""

    def __init__(self, mesh: Mesh, lanes: int, vocabulary: int) -> None:
        """`lanes` is of all replicas together."""
        split = runner.logits_sharding(mesh)
        self._lanes, self._by_lanes = lanes, NamedSharding(mesh, PartitionSpec(split.spec[0]))
        shape = lanes, ceil_div(vocabulary, mesh.size) * mesh.size
        self.random_logits = jax.jit(lambda: 3 * jax.random.normal(jax.random.key(0), shape), out_shardings=split)
        """Makes logits that are split as a model leaves them."""

        def cut(logits: jax.Array, metadata: TPUSupportedSamplingMetadata) -> tuple[jax.Array, jax.Array]:
            return sampling.sample(jax.random.key(0), mesh, logits, metadata, allow_distributed_sampling=False)

        def stock(logits: jax.Array, metadata: TPUSupportedSamplingMetadata) -> object:
            tokens, processed = cut(logits, metadata)
            return tokens, sampling.compute_and_gather_logprobs(processed, tokens, 1)

        self.stock = jax.jit(stock)
        self.stock_distribution = jax.jit(lambda *inputs: jax.nn.log_softmax(cut(*inputs)[1]), out_shardings=split)
        self.ours = jax.jit(lambda logits, batch: runner.sample(None, mesh, logits, batch))

    def for_stock(self, temperature: float) -> TPUSupportedSamplingMetadata:
        """What vllm-tpu's takes after the logits, with top-k and top-p off."""
        ones = np.ones(self._lanes, np.float32)
        top_k = np.zeros(self._lanes, np.int32)
        metadata = TPUSupportedSamplingMetadata(temperature * ones, top_k, ones, do_sampling=True, logprobs=True)
        return jax.device_put(metadata, self._by_lanes)

    def for_ours(self, temperature: float, draw: int = 0) -> runner.Batch:
        """What ours takes. Each lane has its own key, and each `draw` its own random numbers."""
        keys = np.arange(2 * self._lanes, dtype=np.uint32).reshape(-1, 2)
        draws = Draws(keys, np.full(self._lanes, draw, np.int32), np.full(self._lanes, temperature, np.float32))
        return jax.device_put(runner.Batch(draws), self._by_lanes)


def check_head(check: Check, mesh: Mesh, lanes: int, vocabulary: int, temperature: float) -> None:
    """Raises RunError unless ours picks the same greedy tokens, and draws from the same distribution and says so."""
    with jax.set_mesh(mesh):
        heads = Heads(mesh, lanes, vocabulary)
        logits = heads.random_logits()
        for_stock, for_ours = heads.for_stock(temperature), heads.for_ours(temperature)
        # Each is fetched before the next starts: dozens of collectives in flight can deadlock simulated CPU devices.
        our_greedy = np.asarray(heads.ours(logits, heads.for_ours(0))[0])
        stock_greedy = np.asarray(jax.block_until_ready(heads.stock(logits, heads.for_stock(0)))[0])
        batches = (heads.for_ours(temperature, draw) for draw in range(ceil_div(_DRAWS, lanes)))
        draws = [jax.device_get(heads.ours(logits, batch)) for batch in batches]
        tokens = np.stack([tokens for tokens, _ in draws], axis=1)
        logprobs = np.stack([found.logprobs[:, 0] for _, found in draws], axis=1)
        error, deviations = map(float, _disagreement(heads.stock_distribution(logits, for_stock), tokens, logprobs))
        ours, stock = _seconds(heads.ours, logits, for_ours), _seconds(heads.stock, logits, for_stock)
    other_greedy = int(np.count_nonzero(our_greedy != stock_greedy))
    check.figures = {
        "lanes": lanes,
        "other_greedy_tokens": other_greedy,
        "logprob_error": error,
        "deviations": deviations,
        "our_seconds": ours,
        "stock_seconds": stock,
    }
    if other_greedy or not (error <= _LOGPROB_LIMIT and deviations <= _DEVIATIONS_LIMIT):
        raise RunError(
            f"Our sampling head disagrees with vllm-tpu's: on {other_greedy} of {lanes} greedy tokens, by up to "
            f"{error:.2g} nats in a logprob (the limit is {_LOGPROB_LIMIT}), and by {deviations:.1f} standard "
            f"deviations in what it draws (the limit is {_DEVIATIONS_LIMIT})."
        )
    check.summary = (
        f"Ours agrees with vllm-tpu's to {error:.1e} nats, and takes {ours * 1e3:.3g} ms for {lanes:,} lanes, "
        f"where that takes {stock * 1e3:.3g}."
    )


@jax.jit
def _disagreement(distribution: jax.Array, tokens: jax.Array, logprobs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest error of a logprob, and how far the mean logprob or the mean id of the draws is from its due."""
    probabilities = jnp.exp(distribution)

    def deviations(values: jax.Array) -> jax.Array:
        centred = values - (probabilities * values).sum(axis=1, keepdims=True)
        variance = (probabilities * centred**2).sum() * tokens.shape[1]
        return jnp.abs(jnp.take_along_axis(centred, tokens, axis=1).sum()) / jnp.sqrt(variance + 1)

    ids = jnp.linspace(0, 10, distribution.shape[1])
    errors = jnp.abs(jnp.take_along_axis(distribution, tokens, axis=1) - logprobs)
    error = jnp.where(jnp.isnan(errors), jnp.inf, errors).max()  # a maximum over devices can lose a nan
    return error, jnp.maximum(deviations(distribution), deviations(ids))


def _seconds(program: jax.stages.Wrapped, *inputs: object) -> float:
    """The median of a few runs of a program that is already compiled."""
    times = timeit.repeat(lambda: jax.block_until_ready(program(*inputs)), number=1, repeat=_REPEATS)
    return statistics.median(times)
