"""Our sampling head on a vocabulary that is split over chips. It needs no vLLM. The reference is SciPy's softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import special, stats

from benchmarks import hlo_cost, lowering
from tests import support
from tpu_grpo.rollout.choice import FORBIDDEN
from tpu_grpo.rollout.vllm.head import Draws, draw
from tpu_grpo.system.hardware import find_slice

QWEN3_VOCABULARY = 151_936


def head(mesh, **options):
    return jax.jit(functools.partial(draw, sharding=NamedSharding(mesh, PartitionSpec("fsdp", "tp"))), **options)


def drawn(logits, temperature, replicas=2, tp=4, index=0):
    rows = len(logits)
    keys = np.random.default_rng(0).integers(2**32, size=(rows, 2), dtype=np.uint32)
    draws = Draws(keys, np.full(rows, index, np.int32), np.full(rows, temperature, np.float32))
    optimised = {"xla_backend_optimization_level": 2 if rows > 10_000 else 0}  # only many rows repay it
    program = head(support.mesh(replicas, tp), compiler_options=optimised)
    return jax.device_get(program(np.asarray(logits, np.float32), draws))


def shapes(mesh, rows):
    def shape(size, dtype, *axes):
        return jax.ShapeDtypeStruct(size, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    draws = Draws(
        shape((rows, 2), jnp.uint32, "fsdp"), *(shape((rows,), each, "fsdp") for each in ("int32", "float32"))
    )
    return shape((rows, QWEN3_VOCABULARY), jnp.float32, "fsdp", "tp"), draws


@pytest.mark.parametrize("vocabulary", [40, 600, 1024], ids=["one block", "blocks across shards", "whole blocks"])
def test_draws_follow_the_softmax_across_shards(vocabulary):
    random, rows = np.random.default_rng(1), 32_000
    logits = random.uniform(-0.7, 0.7, vocabulary) + np.repeat([0.5, 0, 0.8, 0.2], vocabulary // 4)
    probabilities = special.softmax(logits / 0.7)
    tokens, logprobs = drawn(np.tile(logits, (rows, 1)), 0.7)
    for size in (1, vocabulary // 4):  # each token, and each shard
        found, expected = (
            x.reshape(-1, size).sum(axis=1) for x in (np.bincount(tokens, None, vocabulary), probabilities)
        )
        assert stats.chisquare(found, expected * rows).pvalue > 0.01
    np.testing.assert_allclose(logprobs, np.log(probabilities[tokens]), atol=1e-5)


def test_logprobs_over_qwen3s_vocabulary_with_large_logits():
    logits = (4 * np.random.default_rng(2).normal(size=(8, QWEN3_VOCABULARY)) + 20).astype(np.float32)
    tokens, logprobs = drawn(logits, 0.9)
    expected = special.log_softmax(logits.astype(np.float64) / np.float32(0.9), axis=1)
    np.testing.assert_allclose(logprobs, expected[range(8), tokens], atol=1e-5)


@pytest.mark.parametrize("vocabulary", [24, 1208, 4096])
def test_a_token_depends_on_its_key_and_index_and_not_on_the_mesh(vocabulary):
    logits = np.random.default_rng(3).normal(size=(256, vocabulary))
    tokens, _ = drawn(logits, 1.0, replicas=1, tp=1)
    for replicas, tp in ((4, 2), (1, 8)):
        np.testing.assert_array_equal(drawn(logits, 1.0, replicas, tp)[0], tokens)
    assert (drawn(logits, 1.0, replicas=1, tp=1, index=1)[0] == tokens).mean() < 0.2


def test_greedy_rows_beside_others_take_the_first_largest_logit_and_report_temperature_1():
    logits = np.random.default_rng(4).integers(0, 300, (64, 1200)) / 64  # the largest is there several times
    temperatures = np.tile([0, 2.0], 32)
    tokens, logprobs = drawn(logits, temperatures)
    np.testing.assert_array_equal(tokens[::2], logits[::2].argmax(axis=1))
    assert (tokens[1::2] != logits[1::2].argmax(axis=1)).mean() > 0.9
    expected = special.log_softmax(logits / np.tile([1, 2.0], 32)[:, None], axis=1)
    np.testing.assert_allclose(logprobs, expected[range(64), tokens], atol=1e-5)


@pytest.mark.parametrize("hidden", [FORBIDDEN, -np.inf])
def test_shards_that_a_grammar_hides_whole_are_never_drawn(hidden):
    logits = np.full((64, 1200), hidden)
    logits[:, [299, 300]] = np.log([0.25, 0.75])
    tokens, logprobs = drawn(logits, 1.0)
    assert set(tokens) == {299, 300}
    np.testing.assert_allclose(np.exp(logprobs), np.where(tokens == 299, 0.25, 0.75), atol=1e-5)


def test_a_chip_receives_a_few_numbers_a_row_and_reads_its_logits_a_few_times():
    mesh, rows = support.mesh(2, 4), 512
    cost = hlo_cost.program_cost(head(mesh).lower(*shapes(mesh, 2 * rows)).compile().as_text())
    one_gather = rows * QWEN3_VOCABULARY * 4 * 3 / 4
    assert 0 < cost.sent_bytes < one_gather / 1000
    assert 1 <= cost.read_bytes / (rows * QWEN3_VOCABULARY * 4 / 4) < 12


@pytest.mark.parametrize("name", ["v5e-8", "v6e-8"])
def test_it_lowers_for_a_tpu_with_no_search_top_k_or_sort(name):
    mesh = lowering.tpu_mesh(find_slice(name), tp=4)
    text = head(mesh).trace(*shapes(mesh, 1024)).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.all_gather" in text
    assert not any(word in text for word in ("stablehlo.while", "top_k", "stablehlo.sort"))


@pytest.mark.full
def test_it_moves_far_fewer_bytes_than_vllm_tpus_head_at_512_rows_and_tp_4():
    from benchmarks import heads

    mesh = heads.engine_mesh(jax.devices(), tp=4)
    moved = {side: heads.moved_bytes(program) for side, (program, _) in heads.programs(mesh, 512).items()}
    assert moved["stock"]["bytes_received"] > 1000 * moved["ours"]["bytes_received"]
    assert moved["stock"]["bytes_read"] > 20 * moved["ours"]["bytes_read"]
