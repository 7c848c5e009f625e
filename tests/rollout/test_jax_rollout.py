import dataclasses

import chex
import jax
import numpy as np
import pytest
from tunix.rl.rollout.base_rollout import RolloutConfig

from tests import support, tiny
from tpu_grpo import JaxRollout, load_model
from tpu_grpo.errors import RunError
from tpu_grpo.models.decoder import Decoder, flatten
from tpu_grpo.rollout.jax import decoding
from tpu_grpo.rollout.requests import Request, Sample, Sampling
from tpu_grpo.rollout.stream import Demand
from tpu_grpo.rollout.tunix.ledger import Ledger
from tpu_grpo.rollout.tunix.padding import length_mask, pad_tokens

CONFIG = RolloutConfig(max_prompt_length=128, max_tokens_to_generate=768, temperature=0.7)
STOPS = (tiny.EOS, tiny.END_OF_TURN)


def make(folder, config=CONFIG, mesh=None, **options):
    model, tokenizer = load_model(folder, mesh=mesh)
    return model, JaxRollout(model, tokenizer, mesh, config, **options)


def requests(lengths=(1, 140, 30), size=4):
    random = np.random.default_rng(0)
    prompts = [random.integers(0, tiny.VOCAB, n).tolist() for n in lengths]
    return [Request(p, 20 + 25 * j, (i, j)) for i, p in enumerate(prompts) for j in range(size)]


@pytest.fixture(scope="module")
def llama(checkpoint):
    return make(checkpoint("llama3"))


@pytest.mark.parametrize("variant", ["llama3", "qwen2", "qwen3"])
def test_logprobs_stop_ids_and_limits(checkpoint, variant):
    (model, rollout), asked = make(checkpoint(variant)), requests()
    samples = rollout.sample(asked, Sampling(0.7))
    expected = support.plain_logprobs(model, [r.prompt for r in asked], [s.tokens for s in samples], 0.7)
    for request, sample, row in zip(asked, samples, expected, strict=True):
        np.testing.assert_allclose(sample.logprobs, row[: len(sample.tokens)], atol=1e-4)
        assert not np.isin(sample.tokens[:-1], STOPS).any()
        assert (sample.stop_reason == "stop") == (sample.tokens[-1] in STOPS)
        assert sample.stop_reason == "stop" or len(sample.tokens) == request.max_tokens
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}


@pytest.mark.parametrize(("shape", "rows"), [((1, 1), 3), support.slow((8, 1), 64), ((4, 2), 64)])
def test_samples_do_not_depend_on_the_mesh_or_on_refill(checkpoint, llama, shape, rows):
    _, rollout = make(checkpoint("llama3"), mesh=support.mesh(*shape), max_concurrent=rows)
    for ours, expected in zip(*(r.sample(requests(), Sampling(0.7)) for r in (rollout, llama[1])), strict=True):
        assert ours.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-4)


def test_a_model_too_large_to_copy_splits_a_head_that_the_mesh_does_not_divide(checkpoint, llama, monkeypatch):
    monkeypatch.setattr(decoding, "SAMPLER_COPY_LIMIT", 0)
    mesh, asked = support.mesh(3, 1), requests((30,))
    model, rollout = make(checkpoint("llama3"), mesh=mesh)
    head = decoding.Decoding(Decoder(model.architecture, mesh), STOPS).weights(flatten(model)).head
    assert head.addressable_shards[0].data.shape == (43, 64), "a third of 129 tokens"
    for ours, expected in zip(*(r.sample(asked, Sampling(0.7)) for r in (rollout, llama[1])), strict=True):
        assert ours.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-4)


def test_a_request_beyond_the_context_is_refused_before_any_room_is_made_for_it(llama):
    with pytest.raises(ValueError, match="asks for 1000000000000 more, but the sampler holds"):
        llama[1].sample([Request([5], 10**12)], Sampling())


def test_a_sync_is_refused_while_a_request_is_live(llama):
    model, rollout = llama
    version, asked = rollout.policy_version, requests()
    with rollout.stream(Sampling(0.7), Demand.of(asked)) as stream:
        stream.add(dict(enumerate(asked)))
        stream.advance()
        with pytest.raises(RunError, match="cannot change while it is sampling"):
            rollout.update_params(model)
    assert rollout.policy_version == version
    rollout.update_params(model)
    assert rollout.policy_version == version + 1


def test_a_greedy_prompt_gives_the_same_tokens_alone_and_in_a_batch(llama):
    (alone,) = llama[1].sample(requests()[9:10], Sampling(0))
    assert llama[1].sample(requests(), Sampling(0))[9].tokens.tolist() == alone.tokens.tolist()


def test_a_frozen_uniform_model_gives_new_samples_each_step_and_the_same_on_a_rerun(checkpoint):
    def two_steps(seed):
        _, rollout = make(checkpoint("uniform"), dataclasses.replace(CONFIG, seed=seed))
        config = dataclasses.replace(CONFIG, seed=seed)
        return [rollout.generate(["hi"] * 8, config) for _ in range(2)]

    def rows(outputs):
        return [tuple(tokens) for output in outputs for tokens in output.tokens]

    outputs = two_steps(0)
    assert len(set(rows(outputs))) == 16
    assert rows(two_steps(0)) == rows(outputs) != rows(two_steps(jax.random.key(1)))
    assert {row[-1] for row in rows(outputs)} == set(STOPS), "every stop id stops, and is kept"
    assert not any("<eos>" in text or "<end>" in text for text in outputs[0].text)
    # The folder's generation_config.json asks for top_k: 20, which would give -log(20).
    np.testing.assert_allclose(np.concatenate(outputs[0].logprobs), -np.log(tiny.VOCAB), atol=1e-5)


def test_logprobs_are_found_by_their_tokens_until_the_next_sync(checkpoint):
    model, rollout = make(checkpoint("llama3"))
    output = rollout.generate(["a<eos>b"] * 8, CONFIG)
    rollout.generate(["later"] * 8, CONFIG)
    lengths = [len(tokens) for tokens in output.tokens]
    prompts, mask = output.left_padded_prompt_tokens, length_mask(lengths, 768)
    assert len(set(lengths)) > 1
    assert rollout.pad_id() not in range(tiny.VOCAB)
    assert prompts[0, -4:].tolist() == [rollout.pad_id(), ord("a"), tiny.EOS, ord("b")]
    expected = support.plain_logprobs(model, prompts[:, -3:], output.tokens, 0.7, 768)
    for pad_id, masks in ((rollout.pad_id(), None), (tiny.EOS, None), (0, mask)):
        completions = pad_tokens(output.tokens, 768, pad_id)
        for size in (1, 3, 8):
            parts = [slice(i, i + size) for i in range(0, 8, size)]
            rows = [
                rollout.get_per_token_logps(prompts[s], completions[s], None if masks is None else masks[s])
                for s in parts
            ]
            chex.assert_type(rows, np.float32)
            np.testing.assert_allclose(np.concatenate(rows), expected, atol=1e-4)
    order = [7, 0, 7]
    np.testing.assert_allclose(
        rollout.get_per_token_logps(prompts[order], completions[order], mask[order]), expected[order], atol=1e-4
    )
    completions[1, 0] += 1
    with pytest.raises(ValueError, match="Row 1 is not among the rows sampled"):
        rollout.get_per_token_logps(prompts, completions, mask)
    rollout.update_params(model)
    with pytest.raises(ValueError, match="Row 0 is not among the rows sampled since the last weight sync"):
        rollout.get_per_token_logps(prompts, completions, mask)


def test_a_long_prompt_keeps_the_shape_and_its_end_and_is_counted(llama):
    output = llama[1].generate(None, CONFIG, prompt_token_ids=[[5] * 100, [6] * 2 + [7] * 128] * 4)
    chex.assert_shape(output.left_padded_prompt_tokens, (8, 128))
    assert output.prompt_lengths.tolist() == [100, 128] * 4
    assert set(output.left_padded_prompt_tokens[1]) == {7}
    assert llama[1].truncated_prompts == 4


def sample(tokens, value):
    return Sample(np.int32(tokens), np.full(len(tokens), value, np.float32), "stop")


def test_the_ledger_where_pad_is_eos():
    ledger = Ledger([2])
    ledger.record([5, 2, 6], sample([7, 8, 2], -1), replace=True)
    ledger.record([5, 2, 6], sample([7, 8, 2], -9), replace=False)
    assert ledger.lookup([[2, 5, 2, 6]], [[7, 8, 2, 2, 2]], None).tolist() == [[-1, -1, -1, 0, 0]]
    assert ledger.lookup([[2, 5, 2, 6]], [[7, 8, 2, 2, 2]], [[0, 1, 0, 0, 0]]).tolist() == [[0, -1, 0, 0, 0]]
    with pytest.raises(ValueError, match="Row 0"):
        ledger.lookup([[2, 5, 2, 6]], [[7, 8, 2, 2, 2]], [[1, 1, 1, 1, 0]])


def test_the_ledger_forgets_its_oldest_samples_past_its_cap(monkeypatch):
    monkeypatch.setattr("tpu_grpo.rollout.tunix.ledger.MAX_SAMPLES", 2)
    ledger = Ledger([0])
    for token in (4, 5, 6):
        ledger.record([1], sample([token], -token), replace=True)
    assert ledger.lookup([[1], [1]], [[5], [6]], None).tolist() == [[-5], [-6]]
    with pytest.raises(ValueError, match="the latest 2 are kept"):
        ledger.lookup([[1]], [[4]], None)
