"""vllm-tpu's model runner, made to sample with our head and each request's own random numbers.

The runner reaches its sampler through names of modules, which a subclass cannot override. Those names are replaced for
good, by functions that know our runner's calls by their arguments, and pass any other engine's on unchanged.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference import utils
from tpu_inference.layers.common.sharding import ShardingAxisName
from tpu_inference.layers.jax.sample import sampling
from tpu_inference.runner import decode_loop, tpu_runner
from vllm.v1.outputs import LogprobsTensors

from tpu_grpo.rollout.vllm import head
from tpu_grpo.rollout.vllm.protocols import notes_of

_METADATA, _PADDED_ROWS, _NAMES_BY_REPLICA = 3, 7, 8  # places in what vllm-tpu's `_prepare_inputs` returns


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    """What our head needs of a pass. It travels in the place of vllm-tpu's sampling metadata."""

    draws: head.Draws
    truncation: Any = None
    """vllm-tpu's own metadata, if a row has a top-k or a top-p."""
    logprobs: ClassVar[bool] = True
    do_sampling: ClassVar[bool] = False  # so the runner splits no key of its own


class Runner(tpu_runner.TPUModelRunner):
    """The runner of our engines. With speculative decoding it keeps vllm-tpu's sampler, which checks the drafts."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The fused loop would end as soon as any row stops. Now it runs on, and the host cuts each sample.
        self.eos_token_id = ()

    def _init_random(self) -> None:
        """vllm-tpu's also seeds Python's and NumPy's global generators."""
        self.model_config.seed = self.model_config.seed or 0
        self.rng_key = jax.random.key(self.model_config.seed)

    def load_model(self) -> None:
        """Also drops the engine's key, which our head does not use."""
        super().load_model()
        if not self.speculative_config:
            self.rng_params_for_sampling = None

    def _execute_continue_decode(self, scheduled: Any) -> Any:
        """vllm-tpu's overwrites the scheduler's record of how many tokens it asked for.

        The count of tokens in flight then goes below zero, and an evicted request waits for them for ever.
        """
        counts = dict(scheduled.num_scheduled_tokens)
        output = super()._execute_continue_decode(scheduled)
        scheduled.num_scheduled_tokens.update(counts)
        return output

    def _modify_prev_results(self) -> None:
        """Under async scheduling a 0 holds each token's place until it arrives.

        vllm-tpu's leaves that 0 in a request that was evicted meanwhile, which is later read again with it.
        """
        last = self._pre_async_results
        order = last.logits_indices_selector
        for index, request, _ in () if self.speculative_config else last.request_seq_lens:
            name = last.req_ids[index]
            if name in self.requests and name not in self.input_batch.req_id_to_index:
                row = index if order is None else order[index]
                request.output_token_ids[-1] = int(np.asarray(last.next_tokens)[row])
        super()._modify_prev_results()

    def _prepare_inputs(self, scheduled: Any) -> tuple[Any, ...]:
        inputs = super()._prepare_inputs(scheduled)
        if self.speculative_config:
            return inputs
        metadata, rows, names_by_replica = inputs[_METADATA], inputs[_PADDED_ROWS], inputs[_NAMES_BY_REPLICA]
        draws = head.Draws(np.zeros((rows, 2), np.uint32), np.zeros(rows, np.int32), np.zeros(rows, np.float32))
        truncates = False
        for replica, names in names_by_replica.items():
            for row, name in enumerate(names, replica * rows // self.dp_size):
                request = self.requests[name]
                parameters = request.sampling_params
                read = request.num_computed_tokens + scheduled.num_scheduled_tokens[name]
                draws.key[row] = notes_of(request).key
                draws.length[row] = read - request.num_prompt_tokens
                draws.temperature[row] = parameters.temperature
                truncates |= parameters.top_k > 0 or parameters.top_p < 1
        by_rows = NamedSharding(self.mesh, PartitionSpec(ShardingAxisName.MLP_DATA))
        batch = Batch(utils.device_array(self.mesh, draws, sharding=by_rows), metadata if truncates else None)
        return *inputs[:_METADATA], batch, *inputs[_METADATA + 1 :]


@jax.jit(static_argnames=["mesh", "allow_distributed_sampling"])
def sample(
    passes_before: jax.Array | None,
    mesh: Mesh,
    logits: jax.Array,
    batch: Batch,
    allow_distributed_sampling: bool = False,
) -> tuple[jax.Array, LogprobsTensors]:
    """Takes the place of vllm-tpu's `sample`. Where that gets a key, this gets the number of a fused call's pass."""
    draws = batch.draws
    if passes_before is not None:
        draws = draws._replace(length=draws.length + passes_before)
    if batch.truncation is not None:  # vllm-tpu cuts the logits and applies the temperature, and we draw
        _, logits = sampling.sample(jax.random.key(0), mesh, logits, batch.truncation, allow_distributed_sampling=False)
        draws = draws._replace(temperature=jnp.where(draws.temperature == 0, 0.0, 1.0))
    tokens, logprobs = head.draw(logits, draws, logits_sharding(mesh))
    # vLLM wants the likeliest token beside the drawn one, and a rank. We read neither.
    return tokens, LogprobsTensors(jnp.stack([tokens] * 2, 1), jnp.stack([logprobs] * 2, 1), jnp.zeros_like(tokens))


def logits_sharding(mesh: Mesh) -> NamedSharding:
    """As vllm-tpu's models leave their logits."""
    return NamedSharding(mesh, PartitionSpec(ShardingAxisName.MLP_DATA, ShardingAxisName.MLP_TENSOR))


@functools.cache
def divert_sampling() -> None:
    """Sends the sampling calls of a `Runner` to our head."""
    stock_sample, stock_logprobs = sampling.sample, sampling.compute_and_gather_logprobs
    stock_loop, stock_pass_keys = tpu_runner.continue_decode, decode_loop._split_rngs

    def single_pass(key: Any, mesh: Mesh, logits: jax.Array, metadata: Any, **options: Any) -> Any:
        return (sample if isinstance(metadata, Batch) else stock_sample)(key, mesh, logits, metadata, **options)

    def fused_call(**arguments: Any) -> Any:
        if isinstance(arguments["sampling_metadata"], Batch):
            arguments["sample_fn"] = sample
        return stock_loop(**arguments)

    def pass_keys(key: Any, most_passes: int, passes: Any) -> Any:
        if key is None:
            return np.arange(most_passes, dtype=np.int32), None
        return stock_pass_keys(key, most_passes, passes)

    def logprobs(logits: Any, *arguments: Any, **options: Any) -> Any:
        return logits if isinstance(logits, LogprobsTensors) else stock_logprobs(logits, *arguments, **options)

    tpu_runner.sample, tpu_runner.continue_decode, decode_loop._split_rngs = single_pass, fused_call, pass_keys
    tpu_runner.compute_and_gather_logprobs = sampling.compute_and_gather_logprobs = logprobs
