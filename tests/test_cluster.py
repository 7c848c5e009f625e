import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import Mode, RLCluster
from tunix.rl.rollout.base_rollout import RolloutConfig

from tests import support, tiny
from tpu_grpo import JaxRollout, ShardedRLCluster, load_model
from tpu_grpo.errors import InputError
from tpu_grpo.rollout.tunix.padding import length_mask, pad_tokens

ROLLOUT = RolloutConfig(max_prompt_length=8, max_tokens_to_generate=24, temperature=0.7, kv_cache_size=64)


def make(folder, cls=ShardedRLCluster, engine=JaxRollout, mesh=None, rollout=ROLLOUT, **training):
    mesh = mesh or support.mesh()
    (actor, tokenizer), (reference, _) = (load_model(folder, mesh=mesh) for _ in range(2))
    config = support.cluster_config(engine, rollout, mesh, **training)
    return cls(actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=config)


@pytest.fixture(scope="module")
def cluster(checkpoint):
    return make(checkpoint("llama"), mesh=support.mesh(4, 2))


@pytest.fixture(scope="module")
def output(cluster):
    return cluster.generate(["ab<eos>c"] * 4 + ["x"] * 4)


@pytest.mark.parametrize(
    ("rows", "micro_batch", "spec"),
    [(8, None, P(("fsdp",))), (8, 3, P(("fsdp",))), (5, 2, P(None, ("fsdp",))), (1, 7, P(None, ("fsdp",)))],
)
def test_every_logprob_method_gives_one_masked_sharded_array(cluster, output, rows, micro_batch, spec):
    prompts, tokens = output.left_padded_prompt_tokens[:rows], output.tokens[:rows]
    pad_id, eos_id = cluster.rollout.pad_id(), cluster.rollout.eos_id()
    completions, mask = pad_tokens(tokens, 24, pad_id), length_mask([len(row) for row in tokens], 24)
    mask[:, 1] = False  # a hole, whose token the later ones still see
    unpadded = [row[row != pad_id] for row in prompts]
    expected = support.plain_logprobs(cluster.actor_trainer.model, unpadded, tokens, 0.7, 24) * mask
    for logps in (
        cluster.get_old_per_token_logps(prompts, completions, micro_batch, completion_mask=mask),
        cluster.get_ref_per_token_logps(prompts, completions, pad_id, eos_id, micro_batch, completion_mask=mask),
        cluster.get_actor_per_token_logps(prompts, completions, pad_id, eos_id, micro_batch, completion_mask=mask),
    ):
        chex.assert_shape(logps, (rows, 24))
        chex.assert_type(logps, np.float32)
        assert logps.sharding.spec == spec
        np.testing.assert_allclose(logps, expected, atol=1e-4)


def test_where_pad_is_eos_the_mask_keeps_both_end_of_turn_tokens(cluster):
    prompts, completions = np.array([[2] * 5 + [5, 2, 6]]), pad_tokens([[7, 8, 2]], 24, 2)
    logps = cluster.get_ref_per_token_logps(prompts, completions, 2, 2, completion_mask=length_mask([3], 24))
    expected = support.plain_logprobs(cluster.actor_trainer.model, [[5, 2, 6]], [[7, 8, 2]], 0.7, 24)
    np.testing.assert_allclose(logps, expected, atol=1e-4)


def test_top_k_is_refused_for_training_and_allowed_for_evaluation(checkpoint):
    top_k = dataclasses.replace(ROLLOUT, top_k=1)
    with pytest.raises(InputError, match="importance ratio would be below 1"):
        make(checkpoint("llama"), rollout=top_k)
    cluster = make(checkpoint("llama"), rollout={Mode.TRAIN: ROLLOUT, Mode.EVAL: top_k})
    assert not np.concatenate(cluster.generate(["ab"], mode=Mode.EVAL).logprobs).any()


@pytest.mark.parametrize(
    ("cls", "engine"), [(RLCluster, JaxRollout), (ShardedRLCluster, JaxRollout), (ShardedRLCluster, "vanilla")]
)
def test_under_the_stock_learner_the_sampler_and_the_old_policy_follow_the_actor(checkpoint, cls, engine):
    cluster = make(checkpoint("llama"), cls, engine, max_steps=2)
    actor, initial = cluster.actor_trainer.model, nnx.clone(cluster.actor_trainer.model)
    vowels = lambda prompts, completions, **_: [sum(map(text.count, "aeiou")) for text in completions]  # noqa: E731
    GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.01), vowels).train([{"prompts": np.array(["ab"])}] * 2)
    output = cluster.generate(["ab"] * 8)
    pad_id, prompts = cluster.rollout.pad_id(), [[ord("a"), ord("b")]] * 8
    completions = pad_tokens(output.tokens, 24, pad_id)
    now, at_first = (support.plain_logprobs(model, prompts, output.tokens, 0.7, 24) for model in (actor, initial))
    assert np.abs(now - at_first).max() > 0.05
    old = cluster.get_old_per_token_logps(output.left_padded_prompt_tokens, completions)
    np.testing.assert_allclose(old, now, atol=1e-4)
    # Only after training do the reference and the actor differ, so that one cannot stand in for the other.
    ref = cluster.get_ref_per_token_logps(output.left_padded_prompt_tokens, completions, pad_id, tiny.EOS)
    sampled = length_mask([len(tokens) for tokens in output.tokens], 24)
    np.testing.assert_allclose(np.where(sampled, ref, 0), at_first, atol=1e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(nnx.state(actor)))
    assert pad_id != tiny.EOS or engine == "vanilla"


def test_noise_follows_the_step_so_a_resumed_script_goes_on_where_it_was(checkpoint):
    def samples(cluster, step):
        cluster.global_steps = step  # as Tunix's learner does after it restores a checkpoint
        return [[tokens.tolist() for tokens in cluster.generate(["a"] * 4).tokens] for _ in range(2)]

    whole = make(checkpoint("llama"))
    first, second = samples(whole, 0), samples(whole, 1)
    assert samples(make(checkpoint("llama")), 1) == second != first
    assert first[0] != first[1]
