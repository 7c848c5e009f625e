"""Stop strings: the rule, the JAX sampler's early end, and `rollout.stop` in each kind of episode."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from tests import support, tiny
from tests.episodes.test_episodes import Resender, play, shown
from tests.rollout.test_jax_stream import SAMPLING, groups, make
from tests.scripted import environment
from tpu_grpo import cli
from tpu_grpo.episodes.session import Outcome
from tpu_grpo.episodes.stop_strings import StopStrings
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.rollout.stream import Demand

PIECES = ["a", "b", "ab", "ba\n", "\n", "😀"]


def sample(ids):
    return Sample(np.array(ids, np.int32), -np.arange(len(ids), dtype=np.float32), "length")


@pytest.mark.parametrize("strings", [("\n",), ("😀a", "bb"), ("a\n😀",), ("aaaa",)])
def test_the_cut_is_the_shortest_prefix_that_shows_a_string(strings):
    names = [*PIECES[:4], *(f"<0x{byte:02X}>" for byte in "\n😀".encode())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    spellings, rng, cuts = [[0], [1], [2], [3], [4], [5, 6, 7, 8]], random.Random(0), 0
    stops = StopStrings(strings, tokenizer.decode)
    for _ in range(200):
        ids = [token for spelling in rng.choices(spellings, k=30) for token in spelling]
        ends = [n for n in range(len(ids) + 1) if any(string in tokenizer.decode(ids[:n]) for string in strings)]
        cut, length = stops.cut(sample(ids)), min(ends, default=len(ids))
        assert (cut.tokens.tolist(), len(cut.logprobs)) == (ids[:length], length)
        assert cut.stop_reason == ("stop" if ends else "length")
        assert not stops.reached(np.array(ids[: length - 1]), length)
        cuts += bool(ends)
    assert cuts


def test_a_long_reply_is_decoded_a_few_times_and_not_once_a_token():
    decoded = []
    stops = StopStrings(("b",), lambda ids: decoded.append(len(ids)) or "".join(PIECES[i] for i in ids))
    assert len(stops.cut(sample([0] * 16_000 + [1, 0])).tokens) == 16_001
    assert sum(decoded) < 20 * 16_000


@pytest.mark.parametrize("timed", [False, True])
def test_the_jax_sampler_ends_early_with_the_tokens_that_it_would_have_sampled(checkpoint, timed):
    _, rollout = make(checkpoint("llama3"), (1, 1), 8)
    stops = StopStrings(tuple("abcdefghiklmnop"), tiny.tokenizer().decode)

    def sampled(can_end):
        with rollout.stream(SAMPLING, Demand(5, 4, timed=timed)) as stream:
            stream.add({i: dataclasses.replace(request, can_end=can_end) for i, request in enumerate(groups(5))})
            samples = [stops.cut(each) for _, each in sorted(stream.drain().items())]
            return [(each.tokens.tolist(), each.stop_reason) for each in samples], stream.usage.live_lanes

    (whole, all_work), (early, less_work) = sampled(None), sampled(stops.reached)
    assert early == whole
    assert less_work < 0.7 * all_work


def test_a_completion_keeps_its_stop_string_and_is_not_truncated():
    (episode,), ((request,),), _ = play(None, "x</a>" + "y" * 40, "rollout.stop=[zz, </a>]")
    assert (shown(episode.trajectories[0]), episode.completion, episode.truncated) == ("qX</A>", "x</a>", False)
    assert request.can_end(np.array([*b"x</a>y"]), 2)


@pytest.mark.parametrize("player", [environment(lambda env, _: ("o", 0, env.turn == 2, {})), Resender(2)])
def test_each_turn_ends_at_the_string_and_the_ids_still_only_grow(player):
    (episode,), batches, _ = play(player, "x;y", "rollout.stop=;")
    assert list(map(shown, episode.trajectories)) == ["qX;.oX;"]
    assert all(request.can_end for (request,) in batches)


@pytest.mark.parametrize(("own", "text", "trained"), [("y", "x", "qXY"), ("z", "xy;", "qXY;"), (";", "xy", "qXY;")])
def test_an_agents_own_string_counts_too_and_is_left_out_of_its_text(own, text, trained):
    player = SimpleNamespace(play=lambda session: Outcome(0.0, session.answer(session.task.messages, stop=[own]).text))
    (episode,), *_ = play(player, "xy;z", "rollout.stop=;")
    assert (episode.completion, shown(episode.trajectories[0])) == (text, trained)


@pytest.mark.full
def test_a_run_with_a_stop_string_and_a_grammar_stays_exact(tmp_path):
    settings = ["rollout.stop=b", "rollout.regex=[a-c]{6}", "train.steps=2", f"run.dir={tmp_path}"]
    assert cli.main(["train", "multi-turn", *settings]) == 0
    assert all(line["logprob_gap/max"] < 1e-4 for line in support.records(tmp_path / "metrics.jsonl"))
    conversations = [line["conversation"] for line in support.records(tmp_path / "samples.jsonl")]
    replies = [each["content"] for messages in conversations for each in messages if each["role"] == "assistant"]
    assert any(reply.endswith("b") for reply in replies) and not any("b" in reply[:-1] for reply in replies)
