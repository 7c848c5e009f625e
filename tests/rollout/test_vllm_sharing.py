"""How the real engine shares a group's pages, draws its noise and compiles, read from what each pass is given."""

import collections
import contextlib
import dataclasses
import pickle
import random

import numpy as np
import pytest
from flax import nnx
from tunix.rl.rollout.base_rollout import RolloutConfig

import tpu_grpo
from tests import support, tiny
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.rollout.requests import Request, Sampling
from tpu_grpo.rollout.stream import Demand
from tpu_grpo.rollout.vllm import install

pytestmark = pytest.mark.full

CONTEXT, PAGE, ROWS, GROUP = 128, 16, 16, 8
FUSED = {"rollout_vllm_additional_config": {"enable_continue_decode": True, "max_decode_steps": 8}}
ASYNC = {"rollout_vllm_async_scheduling": True}
ENGINES = {
    "fused-dp2-tp2": FUSED | {"data_parallel_size": 2, "tensor_parallel_size": 2},
    "single-passes-dp2-tp2": {"data_parallel_size": 2, "tensor_parallel_size": 2},
    "fused-small-pool": FUSED | {"rollout_vllm_kwargs": {"num_gpu_blocks_override": 30}},
    "async-dp2-small-pool": ASYNC | {"data_parallel_size": 2, "rollout_vllm_kwargs": {"num_gpu_blocks_override": 60}},
}


@pytest.fixture(scope="module")
def model(checkpoint):
    return tpu_grpo.load_model(checkpoint("qwen3-wide"))[0]


@pytest.fixture(scope="module")
def settings(checkpoint):
    return RolloutConfig(
        max_prompt_length=96,
        max_tokens_to_generate=32,
        temperature=0.7,
        top_k=None,
        data_parallel_size=1,
        tensor_parallel_size=1,
        rollout_vllm_model_version=str(checkpoint("qwen3-wide")),
        rollout_vllm_max_num_seqs=ROWS,
        rollout_vllm_max_num_batched_tokens=128,
    )


@pytest.fixture(scope="module")
def start(model, settings):
    def started(**changes):
        config = dataclasses.replace(settings, **changes)
        mesh = support.mesh(config.data_parallel_size, config.tensor_parallel_size)
        return tpu_grpo.MaskedVllmRollout(model, tiny.tokenizer(), CONTEXT, mesh, config)

    return started


@pytest.fixture(scope="module")
def engines(start):
    started = {}
    yield lambda kind: started.get(kind) or started.setdefault(kind, start(**ENGINES[kind]))
    for rollout in started.values():
        rollout.close()


@pytest.fixture
def rollout(engines, model, request):
    """With an empty prefix cache."""
    rollout = engines(getattr(request, "param", "fused-dp2-tp2"))
    rollout.update_params(nnx.state(model))
    return rollout


def on(*kinds):
    return pytest.mark.parametrize("rollout", kinds, indirect=True)


class Passes:
    """What the runner's page tables show."""

    def __init__(self, runner):
        self.runner = runner
        self.early_reads = self.prompt_tokens = self.evictions = 0
        self.replicas = collections.defaultdict(collections.Counter)  # of each prompt's requests
        self.started = []  # the prompts, in the order of their first passes

    def note(self, scheduled):
        reads, writers = set(), collections.defaultdict(set)
        for name, new in scheduled.num_scheduled_tokens.items():
            request = self.runner.requests[name]
            replica = getattr(scheduled, "assigned_dp_rank", {}).get(name, 0)
            known, (pages,) = request.num_computed_tokens, request.block_ids
            for position in range(known + new):
                page = replica, pages[position // PAGE]
                reads.add((page, name))
                if position >= known:
                    writers[page].add(name)
            self.prompt_tokens += np.clip(len(request.prompt_token_ids) - known, 0, new)
        for request in scheduled.scheduled_new_reqs:
            self.started.append(request.prompt_token_ids)
            replica = getattr(scheduled, "assigned_dp_rank", {}).get(request.req_id, 0)
            self.replicas[tuple(request.prompt_token_ids)][replica] += 1
        self.evictions += len(scheduled.scheduled_cached_reqs.resumed_req_ids)
        self.early_reads += sum(bool(writers[page] - {name}) for page, name in reads)


@pytest.fixture
def passes(rollout, monkeypatch):
    runner = rollout._sampler.model_runner
    passes, prepare_inputs = Passes(runner), runner._prepare_inputs
    monkeypatch.setattr(
        runner, "_prepare_inputs", lambda scheduled: passes.note(scheduled) or prepare_inputs(scheduled)
    )
    return passes


def groups(lengths, max_tokens=12, size=GROUP, shared=0):
    """The prompts have their first `shared` tokens in common, as with a system prompt."""
    tokens = np.random.default_rng(0).integers(3, 100, (len(lengths), CONTEXT))
    tokens[:, :shared] = tokens[0, :shared]
    prompts = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    return [Request(ids, max_tokens, (i, member), i) for i, ids in enumerate(prompts) for member in range(size)]


def gap(model, requests, samples, temperature=1.0):
    prompts, replies = [request.prompt for request in requests], [sample.tokens for sample in samples]
    expected = support.plain_logprobs(model, prompts, replies, temperature)
    return max(
        np.abs(row[: len(each.tokens)] - each.logprobs).max() for row, each in zip(expected, samples, strict=True)
    )


def ideal_prefill(requests):
    """One copy of each full page before a prompt's last token, and each request's own last page."""
    ends = [range(PAGE, len(request.prompt), PAGE) for request in requests]
    pages = {tuple(request.prompt[:end]) for request, each in zip(requests, ends, strict=True) for end in each}
    return PAGE * len(pages) + sum((len(request.prompt) - 1) % PAGE + 1 for request in requests)


@on("fused-dp2-tp2", "single-passes-dp2-tp2")
def test_a_group_reads_its_prompt_once_on_one_replica_and_no_page_early(rollout, passes, model):
    requests = groups([50, 65, 37, 64, 83, 49])
    samples = rollout.sample(requests, Sampling())
    assert passes.early_reads == 0
    assert gap(model, requests, samples) < 1e-3
    assert passes.prompt_tokens == ideal_prefill(requests)
    assert sorted(tuple(each.items()) for each in passes.replicas.values()) == [((0, GROUP),)] * 3 + [((1, GROUP),)] * 3


def test_groups_with_one_system_prompt_share_it_and_still_fill_both_replicas(rollout, passes, model):
    requests = groups([40, 44, 50, 70], shared=2 * PAGE + 3)
    samples = rollout.sample(requests, Sampling())
    assert passes.early_reads == 0
    assert gap(model, requests, samples) < 1e-3
    assert passes.prompt_tokens == ideal_prefill(requests) + 2 * PAGE
    assert sum(passes.replicas.values(), collections.Counter()) == {0: ROWS, 1: ROWS}


@on("fused-small-pool", support.slow("async-dp2-small-pool"))
def test_no_page_is_read_early_when_the_pool_evicts(rollout, passes, model):
    requests = groups([50, 33, 47, 64], max_tokens=60)
    samples = rollout.sample(requests, Sampling())
    assert passes.evictions > 2 and passes.early_reads == 0
    assert gap(model, requests, samples) < 1e-3


@on("fused-small-pool")
def test_later_groups_do_not_take_the_rows_of_siblings_that_wait(rollout, passes):
    requests = groups([17, 17, 17, 17], max_tokens=9)
    rollout.sample(requests, Sampling())
    assert sorted(passes.started[:ROWS]) == sorted(request.prompt for request in requests[:ROWS])


@pytest.mark.parametrize("one_opening", [False, True])
def test_a_conversation_finds_its_earlier_turns_on_its_groups_replica(rollout, passes, model, one_opening):
    first = groups([35] * 4, max_tokens=6, shared=35 * one_opening)
    turns = [dataclasses.replace(request, group=episode) for episode, request in enumerate(first)]
    with rollout.stream(Sampling(), Demand(4, GROUP, conversations=True)) as stream:
        for turn in range(3):
            order = np.random.default_rng(turn).permutation(len(turns)) if turn else range(len(turns))
            before = passes.prompt_tokens
            stream.add({100 * turn + i: turns[i] for i in order})
            samples = [sample for _, sample in sorted(stream.drain().items())]
            assert gap(model, turns, samples) < 1e-3
            assert passes.prompt_tokens - before < len(turns) * (PAGE + 15)
            turns = [
                dataclasses.replace(request, prompt=[*request.prompt, *sample.tokens, *range(20, 34)])
                for request, sample in zip(turns, samples, strict=True)
            ]
    assert passes.early_reads == 0
    assert sum(passes.replicas.values(), collections.Counter()) == {0: 3 * ROWS, 1: 3 * ROWS}


def test_generate_sends_a_prompt_where_the_one_that_it_continues_went(rollout, passes, settings):
    prompts = [request.prompt for request in groups([40] * 4, size=1)]
    rollout.generate(None, settings, prompt_token_ids=prompts)
    for prompt in prompts:
        rollout.generate(None, settings, prompt_token_ids=[[*prompt, 5]])
    assert passes.prompt_tokens == 4 * (40 + 9)


def test_a_group_is_split_only_to_fill_rows_that_would_stand_empty(rollout, passes):
    rollout.sample(groups([40], size=ROWS + 5), Sampling())
    assert list(passes.replicas.values()) == [{0: ROWS, 1: 5}]
    assert passes.early_reads == 0


def test_submitting_takes_the_same_few_messages_for_any_number_of_requests(rollout, monkeypatch):
    scheduler, messages = rollout._feeder.engine.engine_core.engine_core.scheduler, []
    send = scheduler._send_command
    monkeypatch.setattr(scheduler, "_send_command", lambda *message: messages.append(message) or send(*message))
    counts = []
    for count in (2, 128):
        with rollout.stream(Sampling(), Demand(count, GROUP)) as stream:
            messages.clear()
            stream.add(dict(enumerate(groups([20] * count))))
            stream.advance()
            counts.append(len(messages))
    assert counts[0] == counts[1] < 16


SAMPLINGS = {"warm": Sampling(0.7), "greedy": Sampling(0.0), "truncated": Sampling(1.3, 20, 0.9)}
IN_CI = {("fused-dp2-tp2", "warm"), ("single-passes-dp2-tp2", "truncated"), ("fused-small-pool", "greedy")}
"""CI has each way to sample once. `make test-slow` has the other pairs."""


@pytest.mark.parametrize(
    ("rollout", "sampling"),
    [
        (pytest.param if (kind, name) in IN_CI else support.slow)(kind, sampling, id=f"{kind}-{name}")
        for kind in ENGINES
        for name, sampling in SAMPLINGS.items()
    ],
    indirect=["rollout"],
)
def test_the_same_seeds_give_the_jax_samplers_samples_in_any_order(rollout, model, settings, sampling):
    requests = groups([20, 35, 50], max_tokens=40)
    expected = tpu_grpo.JaxRollout(model, tiny.tokenizer(), support.mesh(), settings).sample(requests, sampling)
    samples = rollout.sample(requests[::-1], sampling)[::-1]
    assert [each.tokens.tolist() for each in samples] == [each.tokens.tolist() for each in expected]
    assert max(np.abs(a.logprobs - b.logprobs).max() for a, b in zip(samples, expected, strict=True)) < 1e-3
    assert len({each.tokens.tobytes() for each in samples}) >= (20 if sampling.temperature else 3)


@on("single-passes-dp2-tp2")
def test_a_grammar_over_a_split_vocabulary_gives_the_jax_samplers_samples(rollout, model, settings):
    shape = Grammar(tiny.tokenizer(), tiny.VOCAB, [tiny.EOS, tiny.END_OF_TURN], regex="[a-c][0-4]{1,3}[a-c0-4]")
    requests = [dataclasses.replace(each, grammar=shape if i % 3 else None) for i, each in enumerate(groups([20, 35]))]
    expected = tpu_grpo.JaxRollout(model, tiny.tokenizer(), support.mesh(), settings).sample(requests, Sampling(0.7))
    for sample, other in zip(rollout.sample(requests, Sampling(0.7)), expected, strict=True):
        assert sample.tokens.tolist() == other.tokens.tolist()
        np.testing.assert_allclose(sample.logprobs, other.logprobs, atol=1e-3)


def test_the_start_compiles_what_steps_run_and_no_other_loop(start, model, monkeypatch):
    install.load()  # on a CPU this turns precompilation off, which must hold again after this test
    monkeypatch.setenv("SKIP_JAX_PRECOMPILE", "0")
    small = {"rollout_vllm_max_num_seqs": 8, "rollout_vllm_max_num_batched_tokens": 32, "data_parallel_size": 2}
    with support.compilations() as at_the_start:
        rollout = start(**FUSED, **small)
    with contextlib.closing(rollout):
        runner = rollout._sampler.model_runner
        assert (runner.num_reqs_paddings_per_dp, runner.num_tokens_paddings_per_dp) == ([4, 8], [8, 16, 32])
        counts = collections.Counter(at_the_start)
        assert counts["jit(_decode_core_impl)"] == counts["jit(sample)"] == 2, counts
        assert not any("logprobs" in name or "structured" in name for name in counts)
        for lengths in ([1], [9, 40, 3], [70, 2, 30, 17]):
            rollout.release_for_training()
            rollout.update_params(nnx.state(model))
            with support.compilations() as in_a_step:
                rollout.sample(groups(lengths, max_tokens=30, size=5), Sampling(0.7))
                rollout.sample(groups(lengths, size=1), Sampling(0.0))
            assert in_a_step == []


def test_the_start_also_compiles_for_async_scheduling_and_a_server_that_waits_for_a_batch(start, monkeypatch):
    install.load()
    monkeypatch.setenv("SKIP_JAX_PRECOMPILE", "0")
    server = {"rollout_vllm_server_mode": True, "rollout_vllm_server_mode_submission_threshold": 10}
    small = {"rollout_vllm_max_num_seqs": 8, "rollout_vllm_max_num_batched_tokens": 32}
    with contextlib.closing(start(**ASYNC, **server, **small)) as rollout, support.compilations() as in_a_step:
        assert rollout._sampler._driver._submission_threshold == 10
        assert len(rollout.sample(groups([9, 40], size=5), Sampling(0.7))) == 10
    assert in_a_step == []


def test_the_start_leaves_the_users_generators_as_they_were(start):
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    start().close()
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


def test_a_stock_engine_beside_ours_keeps_its_own_runner_scheduler_and_sampler(rollout, checkpoint, settings):
    from tpu_inference.runner.tpu_runner import TPUModelRunner
    from tunix.rl.rollout.vllm_rollout import VllmRollout
    from vllm import SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler

    model, tokenizer = tpu_grpo.load_model(checkpoint("qwen3-wide"))
    config = dataclasses.replace(settings, return_logprobs=True, rollout_vllm_kwargs={"dtype": "float32"}, **FUSED)
    sampler = VllmRollout(model, tokenizer, CONTEXT, support.mesh(), config)._sampler
    assert type(sampler.model_runner) is TPUModelRunner
    assert type(sampler.llm.llm_engine.engine_core.engine_core.scheduler) is Scheduler
    assert sampler.model_runner.eos_token_id
    parameters = SamplingParams(max_tokens=12, logprobs=1, ignore_eos=True, detokenize=False)
    (output,) = sampler.llm.generate({"prompt_token_ids": [5, 6]}, parameters, use_tqdm=False)[0].outputs
    ranks = [entry[token].rank for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert min(ranks) >= 1 and max(ranks[1:]) > 1, "our head gives no ranks"
