"""Faults to plant in a run, each of a kind that a TPU might have. Each takes a `setattr`, such as monkeypatch's."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from tpu_grpo.rollout.stream import Stream


def corrupt_samples(setattr=setattr, every=50, nats=0.4):
    """One sample in `every` has logprobs that are too high. Returns the list to which those are added, as bytes."""
    advance, count, spoilt = Stream.advance, itertools.count(1), []

    def with_corrupt_ones(stream):
        samples = advance(stream)
        for number, sample in samples.items():
            if next(count) % every == 0:
                samples[number] = dataclasses.replace(sample, logprobs=sample.logprobs + np.float32(nats))
                spoilt.append(samples[number].logprobs.tobytes())
        return samples

    setattr(Stream, "advance", with_corrupt_ones)
    return spoilt


def skipped_sync(setattr=setattr):
    """The sampler keeps the weights that it started with."""
    from tpu_grpo.cluster import ShardedRLCluster

    setattr(ShardedRLCluster, "sync_weights", lambda cluster: None)


def sync_misses_a_tensor(setattr=setattr):
    """One of vLLM's tensors keeps the values of the first sync."""
    from tpu_grpo.rollout.vllm.weight_sync import WeightSync

    write, first = WeightSync.write, []

    def write_all_but_one(sync, source):
        write(sync, source)
        variable = sync._runner.state["model"]["layers"][0]["mlp"]["up_proj"]["weight"]
        first.append(first[0] if first else jnp.copy(variable.get_value()))
        variable.set_value(jnp.copy(first[0]))

    setattr(WeightSync, "write", write_all_but_one)


def page_race(setattr=setattr):
    """vLLM's own scheduler, which offers a prompt's page to its siblings in the pass that writes it."""
    from tpu_grpo.rollout.vllm import scheduler

    setattr(scheduler, "use_our_schedulers", lambda vllm_config: None)


def head_is_off(setattr=setattr, nats=0.01):
    """Our head reports logprobs that are a little too high."""
    from tpu_grpo.rollout.vllm import head

    draw = head.draw
    setattr(head, "draw", lambda *inputs: (draw(*inputs)[0], draw(*inputs)[1] + nats))


def page_race_and_head_is_off():
    page_race()
    head_is_off()


def attention_is_off(setattr=setattr, values=1.0, gradients=1.0):
    """The kernel scales one token's output, or only its gradient."""
    from tpu_grpo.models.attention import blocked

    attend = blocked.attend

    def faulty(q, k, v, plan):
        output = attend(q, k, v, plan)
        fixed = jax.lax.stop_gradient(output[5])
        return output.at[5].set(values * fixed + gradients * (output[5] - fixed))

    setattr(blocked, "attend", faulty)
