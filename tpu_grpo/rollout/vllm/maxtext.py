"""The `MaskedVllmRollout` contract for MaxText's own RL trainer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig

from tpu_grpo.rollout.vllm.rollout import MaskedVllmRollout

# isort: split
from maxtext.integration.vllm.maxtext_vllm_rollout import MaxTextVllmRollout  # imports vLLM, so it comes second


class MaskedMaxTextVllmRollout(MaskedVllmRollout, MaxTextVllmRollout):
    """Constructed like `MaxTextVllmRollout`."""

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: object,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        maxtext_config: Any,
        cache_config_or_size: CacheConfig | int | None = None,
    ) -> None:
        self._maxtext_config = maxtext_config
        options = {"dtype": jnp.dtype(maxtext_config.dtype).name} | rollout_config.rollout_vllm_kwargs
        config = dataclasses.replace(rollout_config, rollout_vllm_kwargs=options)
        super().__init__(rollout_actor, tokenizer, cache_config_or_size, mesh, config)

    def _start_engine(
        self, model: nnx.Module, tokenizer: object, context: int, mesh: Mesh | None, config: RolloutConfig
    ) -> None:
        unchecked = nnx.Dict()
        if not config.rollout_mapping_config.to_hf_mappings:  # vLLM runs MaxText's own model, and MaxText checks it
            unchecked = nnx.clone(model)
            nnx.update(unchecked, jax.tree.map(jnp.copy, nnx.state(model, nnx.Param)))
        MaxTextVllmRollout.__init__(self, unchecked, tokenizer, mesh, config, self._maxtext_config, context)
