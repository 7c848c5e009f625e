"""The packed update against a plain padded one, written from the papers' formulas."""

import dataclasses
import functools
import statistics

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests import support
from tests.update.forests import MAX_LENGTH, random_groups
from tpu_grpo import load_model
from tpu_grpo.config.schema import RL
from tpu_grpo.errors import RunError
from tpu_grpo.models.decoder import Decoder, flatten
from tpu_grpo.update.scoring import Scorer
from tpu_grpo.update.updater import Updater

TEMPERATURE, ROWS, EPISODES = 0.8, 32, 16


def update(updater, groups):
    return updater.update(support.packed(updater, groups))


def make(folder, rl, mesh=None, row_tokens=96, tx=None, remat=False):
    mesh = mesh or support.mesh()
    model, _ = load_model(folder, mesh=mesh, remat=remat)
    reference = nudge(nnx.clone(model), 1) if rl.kl_weight else None
    updater = Updater(
        model,
        nnx.Optimizer(model, tx or optax.adam(1e-2), wrt=nnx.Param),
        None if reference is None else flatten(reference),
        Scorer(Decoder(model.architecture, mesh), TEMPERATURE, 32),
        rl,
        row_tokens=row_tokens,
        max_completion_tokens=MAX_LENGTH,
    )
    return model, reference, updater


def nudge(model, seed):
    random = np.random.default_rng(seed)
    move = lambda x: jax.device_put(np.asarray(x) + random.normal(size=x.shape).astype("f4") * 0.01, x.sharding)  # noqa: E731
    nnx.update(model, jax.tree.map(move, nnx.state(model)))
    return model


def padded(groups):
    episodes = [episode for group in groups for episode in group.episodes]
    ids, mask = np.zeros((ROWS, MAX_LENGTH), np.int32), np.zeros((ROWS, MAX_LENGTH))
    sampler, owner = np.zeros((ROWS, MAX_LENGTH), np.float32), np.zeros((EPISODES, ROWS))
    for row, (index, t) in enumerate((i, t) for i, e in enumerate(episodes) for t in e.trajectories):
        size = len(t.tokens)
        ids[row, :size], mask[row, :size], sampler[row, :size], owner[index, row] = t.tokens, t.sampled, t.logprobs, 1
    return ids, mask, sampler, owner


def sampled_by(model, groups, noise=0.0):
    """The groups with the logprobs that a sampler of this model would report."""
    table = np.asarray(support.dense_logprobs(model, padded(groups)[0], TEMPERATURE))
    rows = iter(table + noise * np.random.default_rng(0).normal(size=table.shape).astype("f4"))

    def fill(t):
        return dataclasses.replace(t, logprobs=next(rows)[: len(t.tokens)] * t.sampled)

    def episodes(group):
        return tuple(dataclasses.replace(e, trajectories=tuple(map(fill, e.trajectories))) for e in group.episodes)

    return [dataclasses.replace(group, episodes=episodes(group)) for group in groups]


def plain_advantages(groups, rl):
    result = []
    for group in groups:
        scores = [e.reward for e in group.episodes if e.reward is not None]
        centre = statistics.mean(scores) if scores else 0
        scale = 1 if rl.loss == "dr_grpo" or len(scores) < 2 else statistics.stdev(scores) + 1e-4
        result += [0 if e.reward is None else (e.reward - centre) / scale for e in group.episodes]
    return np.array(result, np.float32)


@functools.partial(nnx.jit, static_argnums=1)
@nnx.value_and_grad
def plain_update(model, rl, ids, mask, sampler, owner, old, ref, advantage, kept):
    logp = support.dense_logprobs(model, ids, TEMPERATURE)
    mask = mask * (kept @ owner)[:, None]
    lengths = jnp.maximum(owner @ mask.sum(1), 1)
    ratio, a = jnp.exp(logp - old), (advantage @ owner)[:, None]
    if rl.loss == "gspo":
        ratio = (jnp.exp(owner @ ((logp - old) * mask).sum(1) / lengths) @ owner)[:, None]
    loss = -jnp.minimum(ratio * a, jnp.clip(ratio, 1 - rl.clip_low, 1 + rl.clip_high) * a)
    if rl.loss == "cispo":
        loss = -jax.lax.stop_gradient(jnp.minimum(ratio, rl.cispo_cap)) * a * logp
    if rl.importance_cap:
        loss = loss * jnp.minimum(jnp.exp(old - sampler), rl.importance_cap)
    loss = (loss + rl.kl_weight * (jnp.exp(ref - logp) - (ref - logp) - 1)) * mask
    if rl.loss in ("grpo", "gspo"):
        return (owner @ loss.sum(1) / lengths).sum() / kept.sum()
    return loss.sum() / (kept.sum() * MAX_LENGTH if rl.loss == "dr_grpo" else mask.sum())


def vector(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def assert_same_gradient(ours, expected):
    assert np.linalg.norm(vector(ours) - vector(expected)) < 2e-5 * np.linalg.norm(vector(expected))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama3", {"loss": "grpo", "kl_weight": 0.3, "importance_cap": 1.1}),
        ("qwen3", {"loss": "dapo", "clip_high": 0.28, "mask_truncated": True, "importance_cap": 1.1}),
        ("qwen2", {"loss": "dr_grpo", "importance_cap": None}),
        # GSPO has one ratio a sequence, so token-wise importance weights have no plain counterpart.
        ("llama", {"loss": "gspo", "clip_low": 0.03, "clip_high": 0.03, "kl_weight": 0.1, "importance_cap": None}),
        ("qwen3", {"loss": "cispo", "cispo_cap": 1.1}),
    ],
    ids=lambda value: value["loss"] if isinstance(value, dict) else value,
)
def test_packed_loss_and_gradient_equal_padded_ones(checkpoint, variant, settings):
    rl = RL(max_logprob_gap=1, **settings)
    model, reference, updater = make(checkpoint(variant), rl, remat=variant == "qwen2")
    clipped, micro_batches = [], []
    for seed in range(5):
        groups = sampled_by(model, random_groups(seed), noise=0.1)
        arrays, batch = padded(groups), support.packed(updater, groups)
        micro_batches.append(len(batch.rows))
        assert rl.kl_weight or batch.metrics["samples/skipped"] >= 4
        old, ref = (support.dense_logprobs(m, arrays[0], TEMPERATURE) for m in (model, reference or model))
        kept = np.array([not (rl.mask_truncated and e.truncated) for g in groups for e in g.episodes], np.float32)
        for first in (True, False):
            gradient, metrics = updater.gradient(batch, first)
            loss, expected = plain_update(model, rl, *arrays, old, ref, plain_advantages(groups, rl), kept)
            assert metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
            chex.assert_trees_all_equal_shapes(gradient, nnx.as_pure(expected))
            assert_same_gradient(gradient, expected)
            clipped.append(metrics["clip_fraction"])
            nudge(model, seed + 10)
    assert max(micro_batches) > 1, "the gradient should be accumulated over micro-batches"
    assert not any(clipped[::2]), "an on-policy token is never clipped"
    assert all(clipped[1::2]), "the second iteration should reach the clip"


@pytest.fixture(scope="module")
def on_one_device(checkpoint):
    rl = RL(loss="gspo", kl_weight=0.1, num_iterations=2)
    model, _, updater = make(checkpoint("qwen2"), rl, row_tokens=512, tx=optax.sgd(0.1))
    before, groups = vector(nnx.state(model)), sampled_by(model, random_groups(0))
    assert len(support.packed(updater, groups).rows) == 1
    return rl, groups, update(updater, groups), before - vector(nnx.state(model)), before


@pytest.mark.parametrize("shape", [(8, 1), (4, 2)])
def test_eight_devices_with_small_rows_equal_one_with_a_single_row(checkpoint, on_one_device, shape):
    rl, groups, expected, change, before = on_one_device
    model, _, updater = make(checkpoint("qwen2"), rl, support.mesh(*shape), tx=optax.sgd(0.1))
    metrics = update(updater, groups)
    for key in ("loss", "kl", "entropy", "grad_norm", "logprob_gap/tokens"):
        assert metrics[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6)
    assert np.linalg.norm(before - vector(nnx.state(model)) - change) < 1e-4 * np.linalg.norm(change)
    assert model.layers[0].mlp.up_proj.kernel[...].addressable_shards[0].data.shape == (64 // shape[0], 96 // shape[1])


@pytest.fixture(scope="module")
def moving(checkpoint):
    """An updater whose optimiser has momentum."""
    model, _, updater = make(checkpoint("qwen3"), RL(mask_truncated=True, advantage_scale="none"))
    assert update(updater, sampled_by(model, random_groups(0)))["updated"] == 1
    return model, updater


def changed(groups, change):
    return [dataclasses.replace(group, episodes=tuple(map(change, group.episodes))) for group in groups]


def truncate(episode):
    paths = tuple(dataclasses.replace(t, stop_reason="length") for t in episode.trajectories)
    return dataclasses.replace(episode, trajectories=paths)


@pytest.mark.parametrize("change", [truncate, lambda episode: dataclasses.replace(episode, reward=1.0)])
def test_with_nothing_to_learn_one_group_is_scored_and_nothing_moves(moving, change):
    model, updater = moving
    groups, before = changed(sampled_by(model, random_groups(1)), change), vector(updater.state)
    metrics = update(updater, groups)
    assert (metrics["updated"], metrics["loss"], metrics["samples/skipped"]) == (0, 0, 12)
    assert metrics["logprob_gap/tokens"] == sum(episode.num_sampled for episode in groups[0].episodes)
    assert np.isfinite(list(metrics.values())).all()
    np.testing.assert_array_equal(vector(updater.state), before)


def test_a_gap_stops_the_run_before_the_update(moving):
    model, updater = moving
    before = vector(updater.state)
    with pytest.raises(RunError, match=r"disagree by 0\.0\d+ nats.*limit is 0\.002.*Likely causes"):
        update(updater, sampled_by(model, random_groups(1), noise=0.02))
    np.testing.assert_array_equal(vector(updater.state), before)


def test_a_gradient_that_is_not_finite_is_never_applied(moving):
    model, updater = moving
    before = vector(updater.state)
    overflow = lambda episode: dataclasses.replace(episode, reward=(episode.reward or 0) * 1e30)  # noqa: E731
    metrics = update(updater, changed(sampled_by(model, random_groups(1)), overflow))
    assert metrics["updated"] == 0
    assert not np.isfinite(metrics["grad_norm"])
    np.testing.assert_array_equal(vector(updater.state), before)
