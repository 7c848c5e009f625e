"""Splash's tables against the dense mask, in blocks of 4 tokens so that a row has many."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models import trees
from tpu_grpo.models.attention import splash
from tpu_grpo.models.attention.mask import TreeMask

SIZE = 4
planned = jax.jit(splash.plan)


def plan_of(parents, window=None, size=SIZE):
    return jax.device_get(planned(TreeMask(*jnp.asarray(trees.layout(parents)).reshape(2, -1, size), window)))


def forests(blocks):
    length = blocks * SIZE
    yield from (trees.chain(length), trees.padding(length), trees.caterpillar(blocks, SIZE))
    yield from (trees.comb(length, tooth) for tooth in (1, 2, 5, 9))
    yield from (trees.broom(length, length // 2, bristle) for bristle in (1, 3, 9))
    yield from (trees.random_tree(length, seed, run) for seed in range(15) for run in (2, 5, 20))


def mask_of(info, transposed):
    kind, patterns = info.block_mask[0, :, :, None, None], info.partial_mask_blocks[info.mask_next[0]]
    blocks = np.where(kind == 1, patterns.swapaxes(2, 3) if transposed else patterns, kind == 2)
    return np.block([list(row) for row in blocks])


@pytest.mark.parametrize(("blocks", "window"), [(1, None), (2, None), (5, None), (24, None), (24, 1), (24, 14)])
def test_the_tables_spell_out_the_dense_mask_and_run_no_hidden_block(blocks, window):
    for parents in forests(blocks):
        plan, dense = plan_of(parents, window), trees.dense_mask(parents, window)
        assert plan.fits
        np.testing.assert_array_equal(mask_of(plan.by_query, transposed=False), dense)
        np.testing.assert_array_equal(mask_of(plan.by_key, transposed=True), dense)
        tiles = dense.reshape(blocks, SIZE, blocks, SIZE)
        kinds = tiles.any(axis=(1, 3)).astype(int) + tiles.all(axis=(1, 3))
        np.testing.assert_array_equal(plan.by_query.block_mask[0], kinds)


def test_a_caterpillar_comes_within_one_of_the_bound():
    used = plan_of(trees.caterpillar(24, SIZE)).by_query.mask_next.max() + 1
    assert used == splash.capacity(24, windowed=False) - 1


def test_a_window_can_overflow_the_list_and_the_plan_says_so():
    blocks, size = 48, 32
    # A spine with one token in each of 24 blocks, then 24 branches, in each of which the window slides off all of it.
    parents = trees.broom(blocks * size, handle=24 * size, bristle=size)
    parents[size : 24 * size : size] = np.arange(0, 23 * size, size)
    parents[24 * size :: size] = 23 * size
    assert splash.can_overflow(blocks, windowed=True)
    assert not plan_of(parents, window=size, size=size).fits


def changes(indices):
    return [index for index, _ in itertools.groupby(indices)]


def test_a_step_that_needs_no_block_fetches_none():
    for parents in forests(24):
        by_query, by_key, _ = plan_of(parents)
        kind = by_query.block_mask[0]
        query_blocks, key_blocks = np.indices(kind.shape)
        walks = [(by_query, np.s_[:], key_blocks), *((by_key, np.s_[:, j], query_blocks) for j in range(24))]
        for info, steps, wanted in walks:
            runs, partial = kind[steps] > 0, kind[steps] == 1
            data, slots = info.data_next[0][steps], info.mask_next[0][steps]
            np.testing.assert_array_equal(data[runs], wanted[steps][runs])
            assert changes(data.ravel()) == changes(data[runs])
            assert changes(slots.ravel()) == changes(slots[partial])
