"""Run by test_maxtext.py, in a process of its own."""

import functools
import sys
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AbstractMesh
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import RLCluster

from benchmarks import lowering
from tests import support
from tpu_grpo import MaskedMaxTextVllmRollout
from tpu_grpo.config.loading import load_config, override
from tpu_grpo.models import sharding
from tpu_grpo.models.maxtext import maxtext_config
from tpu_grpo.records import Trajectory
from tpu_grpo.rollout.tunix.padding import length_mask, pad_tokens
from tpu_grpo.system.hardware import find_slice
from tpu_grpo.trainer import assembly
from tpu_grpo.trainer.inputs.loading import load_inputs
from tpu_grpo.update.packing import pack_episodes
from tpu_grpo.update.programs import working_weights


def abstract_maxtext(settings, architecture, mesh, row_tokens):
    """In place of `load_maxtext`: the same model, with shapes for weights."""
    from maxtext.utils.model_creation_utils import apply_tunix_adapter, create_nnx_abstract_model

    config = maxtext_config(settings, architecture, mesh, row_tokens)
    sizes = tuple(mesh.shape["fsdp"] if axis == "fsdp" else 1 for axis in config.mesh_axes)
    own = AbstractMesh(sizes, tuple(config.mesh_axes), abstract_device=mesh.abstract_device)
    model = apply_tunix_adapter(create_nnx_abstract_model(config, own)[1], config, None)
    model.architecture = architecture
    return model


def check_lowering(config):
    # The row's largest block is 256, where MaxText's own 512 would not divide it.
    config = override(config, ["model.dtype=bfloat16", "train.row_tokens=1280"])
    # MaxText chooses its attention by the platform of the mesh's first device, and an abstract mesh has none.
    chips = property(lambda mesh: np.full(mesh.axis_sizes, mesh.abstract_device))
    with (
        mock.patch.object(assembly, "load_maxtext", abstract_maxtext),
        mock.patch.object(AbstractMesh, "devices", chips),
    ):
        kernels = lowering.lower(lowering.tpu_update(config, find_slice("v5e-8")).accumulate())
    assert any("fwd" in name for name in kernels) and any("dkv" in name for name in kernels), kernels


def main(config):
    from maxtext.integration.vllm.maxtext_vllm_rollout import MaxTextVllmRollout

    inputs, mesh = load_inputs(config), support.mesh()
    pack_settings = assembly.pack_settings(config, inputs.architecture, mesh)
    model = assembly.load_actor(config, inputs.architecture, mesh, pack_settings)
    scorer = assembly.scorer(config, model, mesh)

    for row_tokens in (1280, 2048):  # on a TPU its attention refuses a row that one of its blocks does not divide
        settings = maxtext_config(config.model.maxtext, inputs.architecture, mesh, row_tokens).get_keys()
        blocks = [size for name, size in settings.items() if name.startswith("sa_block_")]
        assert blocks and all(row % block == 0 for row in scorer.pack_sizes(row_tokens) for block in blocks)

    def logprobs(prompts, completions):
        """All in one packed row."""
        episodes = [[Trajectory.single_turn(*pair)] for pair in zip(prompts, completions, strict=True)]
        (rows,) = pack_episodes(episodes, [pack_settings.tokens], share=scorer.shares_prefixes)
        found = np.asarray(score(working_weights(scorer, assembly.base_weights(model)), sharding.put_batch(rows, mesh)))
        return [found[rows.episode == i] for i in range(len(episodes))]

    score = jax.jit(scorer.logprobs)
    prompts, completions = [[5, 6, 7], [5, 6, 7], [9]], [[8, 9, 10, 2], [8, 11], [12, 13, 14]]
    expected = support.torch_logprobs(config.model.name, prompts, completions)
    for i, packed in enumerate(logprobs(prompts, completions)):
        np.testing.assert_allclose(packed, logprobs(prompts[i : i + 1], completions[i : i + 1])[0], atol=1e-5)
        np.testing.assert_allclose(packed, expected[i, : len(packed)], atol=1e-3)

    # As MaxText's train_rl builds its cluster and learner.
    _, rollout_config = assembly.rollout_engine(config, inputs.architecture, mesh)
    engine = functools.partial(MaskedMaxTextVllmRollout, maxtext_config=model.base.config)
    settings = support.cluster_config(engine, rollout_config, model.base.mesh, mesh, optax.sgd(0.1), max_steps=2)
    cluster = RLCluster(actor=model, tokenizer=inputs.tokenizer, cluster_config=settings)
    assert isinstance(cluster.rollout, MaxTextVllmRollout)
    before = jax.device_get(nnx.state(model, nnx.Param))

    def spread(prompts, completions, **_):
        return [float(sum(map(ord, text))) for text in completions]

    GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.0), spread).train([{"prompts": np.array(["ab"])}] * 2)
    model = cluster.actor_trainer.model
    assert not np.allclose(jax.tree.leaves(before)[-1], jax.tree.leaves(nnx.state(model, nnx.Param))[-1])
    output = cluster.rollout.generate(["ab"] * 8, rollout_config)
    tokens, mask = pad_tokens(output.tokens, 8, -1), length_mask(list(map(len, output.tokens)), 8)
    found = cluster.rollout.get_per_token_logps(output.left_padded_prompt_tokens, tokens, completion_mask=mask)
    assert found.shape == (8, 8)
    for row, expected in zip(found, logprobs([[97, 98]] * 8, output.tokens), strict=True):
        np.testing.assert_allclose(row[: len(expected)], expected, atol=1e-3)


if __name__ == "__main__":
    main(load_config(sys.argv[1]))
    check_lowering(load_config(sys.argv[1]))
