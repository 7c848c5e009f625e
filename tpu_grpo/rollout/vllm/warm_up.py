"""Compiles the programs that sampling will run, by running each once.

vllm-tpu's own precompilation makes the fused loop for greedy rows without logprobs, and a sampler that we do not call.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tpu_grpo.rollout.requests import Request


def warm_up(runner: Any, sample: Callable[[Sequence[Request]], object]) -> None:
    """Has `sample` make one pass of each shape that the engine pads to."""
    random, vocabulary, groups = np.random.default_rng(0), runner.model_config.get_vocab_size(), itertools.count()
    guard, runner.maybe_forbid_compile = runner.maybe_forbid_compile, contextlib.nullcontext()
    try:
        for lengths in _prompt_lengths(runner):
            # The replicas take unrelated prompts in turn, so each gets one of every length.
            prompts = [random.integers(vocabulary, size=length) for length in np.repeat(lengths, runner.dp_size)]
            sample([Request(prompt.tolist(), 1, group=next(groups)) for prompt in prompts])
        if runner.scheduler_config.async_scheduling:  # which moves each token into the next pass on the chips
            with jax.set_mesh(runner.mesh):
                runner.compilation_manager._precompile_substitute_placeholder_token()
                runner.compilation_manager._flush_compilations()
    finally:
        runner.maybe_forbid_compile = guard


def _prompt_lengths(runner: Any) -> Iterator[list[int]]:
    """Of one replica's requests, for each pair of a padded number of rows and a padded number of tokens."""
    limits, longest = runner.scheduler_config, runner.max_model_len - 1
    for fewest_rows, most_rows in _ranges(runner.num_reqs_paddings_per_dp, limits.max_num_seqs):
        yield [1] * fewest_rows  # a token a row is decoding, fused or not
        for fewest_tokens, most_tokens in _ranges(runner.num_tokens_paddings_per_dp, limits.max_num_batched_tokens):
            tokens = max(fewest_tokens, fewest_rows + 1)
            rows = max(fewest_rows, math.ceil(tokens / longest))
            if tokens <= most_tokens and rows <= most_rows:
                yield [len(part) for part in np.array_split(range(tokens), rows)]


def _ranges(padded_sizes: Sequence[int], limit: int) -> list[tuple[int, int]]:
    """The least and the greatest size that is padded to each of these."""
    return [(below + 1, min(size, limit)) for below, size in itertools.pairwise([0, *padded_sizes]) if below < limit]
