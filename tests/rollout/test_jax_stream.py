"""The JAX sampler as a stream: refill, cancelling, conversations, and independence of place and time."""

import heapq

import jax
import numpy as np
import pytest
from tunix.rl.rollout.base_rollout import RolloutConfig

from tests import support, tiny
from tpu_grpo import JaxRollout, load_model
from tpu_grpo.rollout.jax.decoding import Decoding
from tpu_grpo.rollout.requests import Request, Sampling
from tpu_grpo.rollout.stream import Demand

SAMPLING = Sampling(0.7)


def make(folder, shape, rows, prompt_tokens=256, reply_tokens=96):
    model, tokenizer = load_model(folder, mesh=support.mesh(*shape))
    config = RolloutConfig(max_prompt_length=prompt_tokens, max_tokens_to_generate=reply_tokens)
    return model, JaxRollout(model, tokenizer, None, config, max_concurrent=rows)


def groups(count, size=4, seed=0):
    random = np.random.default_rng(seed)
    prompts = [random.integers(0, tiny.VOCAB, random.integers(1, 200)).tolist() for _ in range(count)]
    return [Request(p, int(random.integers(1, 96)), (i, j), i) for i, p in enumerate(prompts) for j in range(size)]


def gaps(model, requests, samples):
    """How far each sample's logprobs are from those of its whole sequence, computed afresh."""
    rows = support.plain_logprobs(model, [r.prompt for r in requests], [s.tokens for s in samples], 0.7)
    return [np.abs(s.logprobs - row[: len(s.tokens)]).max() for s, row in zip(samples, rows, strict=True)]


def trickled(rollout, demand, requests, seed):
    """Samples the requests in a random order, a few at a time, among others that are cancelled half-way."""
    random = np.random.default_rng(seed)
    order, samples = random.permutation(len(requests)).tolist(), {}
    decoys = dict(enumerate(groups(3, seed=seed + 100), len(requests)))
    with rollout.stream(SAMPLING, demand) as stream:
        stream.add(decoys)
        while order:
            stream.add({i: requests[i] for i in [order.pop() for _ in range(min(random.integers(4), len(order)))]})
            samples |= stream.advance()
            if len(order) < len(requests) // 2:
                stream.cancel(decoys)
        late = stream.drain()
    assert not late.keys() & decoys.keys()
    return [(samples | late)[i] for i in range(len(requests))]


@pytest.fixture
def prefilled(monkeypatch):
    """For each prefill, how many tokens the slots lacked."""
    counts, prefill = [], Decoding.prefill

    def counting(self, trunk, prompts, cache):
        counts.append(int(np.maximum(prompts.prefilled - prompts.cached, 0).sum()))
        return prefill(self, trunk, prompts, cache)

    monkeypatch.setattr(Decoding, "prefill", counting)
    return counts


@pytest.mark.parametrize(("shape", "rows"), [support.slow((1, 1), 11), ((2, 2), 8)])
def test_in_a_timed_stream_no_bit_of_a_sample_depends_on_its_slot_or_its_time(checkpoint, shape, rows):
    model, rollout = make(checkpoint("llama3"), shape, rows)
    requests, demand = groups(6), Demand(6, 4, conversations=True, timed=True)
    first, *others = [trickled(rollout, demand, requests, seed) for seed in range(3)]
    assert max(gaps(model, requests, first)) < 1e-4
    for other in others:
        assert [s.tokens.tobytes() + s.logprobs.tobytes() for s in other] == [
            s.tokens.tobytes() + s.logprobs.tobytes() for s in first
        ]


@pytest.fixture(scope="module")
def two_shards(checkpoint):
    return make(checkpoint("llama3"), (2, 1), 8)


@pytest.mark.full
def test_a_batch_that_shrinks_and_grows_again_gives_the_same_tokens(two_shards):
    (model, rollout), requests = two_shards, groups(16)
    together, apart = rollout.sample(requests, SAMPLING), trickled(rollout, Demand(16, 4), requests, 0)
    assert [sample.tokens.tolist() for sample in apart] == [sample.tokens.tolist() for sample in together]
    assert max(gaps(model, requests * 2, together + apart)) < 1e-4


def test_a_freed_row_is_refilled_at_once_and_each_prompt_is_prefilled_once(two_shards, prefilled):
    requests = groups(16)
    with two_shards[1].stream(SAMPLING, Demand(16, 4)) as stream:
        stream.add(dict(enumerate(requests)))
        samples = stream.drain()
    lengths, free_at = [len(samples[i].tokens) for i in range(64)], [0] * 16
    for length in lengths:
        heapq.heapreplace(free_at, free_at[0] + length)
    in_waves = np.reshape(lengths, (4, 16)).max(axis=1).sum()
    assert stream.usage.iterations <= 1.15 * max(free_at) < 0.8 * in_waves
    assert stream.usage.live_lanes == sum(lengths)
    assert 8 * stream.usage.iterations < stream.usage.computed_lanes < 16 * stream.usage.iterations
    assert sum(prefilled) == sum(len(request.prompt) - 1 for request in requests[::4])


def test_nothing_compiles_after_the_first_stream_whatever_its_lengths(two_shards):
    rollout = two_shards[1]
    rollout.sample([Request(request.prompt, 1, (), request.group) for request in groups(16)], Sampling(0.7, top_k=9))
    with support.compilations() as names:
        rollout.sample(groups(16, seed=1), Sampling(0.7, top_k=9))
    assert names == []


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_a_conversation_keeps_its_kv_between_turns(checkpoint, shape, prefilled):
    model, rollout = make(checkpoint("llama3"), shape, 4, 128, 384)
    random, numbers = np.random.default_rng(0), iter(range(100))
    talks = {i: random.integers(0, tiny.VOCAB, n).tolist() for i, n in enumerate((5, 129, 200, 290))}

    def turn(stream, *speakers, observation=45):
        asked = {next(numbers): Request(list(talks[i]), 8, (i,), i) for i in speakers}
        stream.add(asked)
        samples = [sample for _, sample in sorted(stream.drain().items())]
        for i, sample in zip(speakers, samples, strict=True):
            talks[i] += sample.tokens.tolist() + random.integers(0, tiny.VOCAB, observation).tolist()
        return gaps(model, asked.values(), samples)

    with rollout.stream(SAMPLING, Demand(4, 1, conversations=True)) as stream:
        assert max(turn(stream, 0, 1, 2, 3)) < 1e-4
        assert max(turn(stream, 3, 1)) < 1e-4
        assert prefilled[-1] <= 2 * (8 + 45)
        talks[3][130:] = talks[3][130:][::-1]  # an agent rewrites its history
        assert max(turn(stream, 0, 1, 2, 3, observation=1)) < 1e-4
        stream._prompts_kv = jax.tree.map(lambda x: x * 0, stream._prompts_kv)
        short, long = turn(stream, 0, 3, observation=1)
        assert short < 1e-4 < long, "whole chunks are read from the cache, so a spoilt one shows"
    with rollout.stream(SAMPLING, Demand(4, 1, conversations=True)) as stream:
        assert max(turn(stream, 0, 3)) < 1e-4, "no KV outlives its stream"


@pytest.mark.parametrize("bad", [Request([], 4), Request([5], 0), Request([5] * 257, 4), Request([5], 97)])
def test_a_request_that_cannot_be_served_queues_nothing(two_shards, bad):
    with two_shards[1].stream(SAMPLING, Demand(16, 4)) as stream:
        with pytest.raises(ValueError, match=r"needs a prompt|longer than the demand"):
            stream.add({0: Request([5], 4), 1: bad})
        assert stream.drain() == {}
