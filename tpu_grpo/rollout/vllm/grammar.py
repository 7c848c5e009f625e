"""Applies grammars inside a vllm-tpu model runner.

vLLM's own structured outputs cannot serve. vllm-tpu 0.31.0 sorts request ids as text and so hands masks to
the wrong requests, and ignores that data parallelism reorders the logits. Here each mask is made from its
request's own tokens, by the code that the trainer replays.
"""

import math
from typing import Any

import jax
import numpy as np

from tpu_grpo.errors import InputError
from tpu_grpo.rollout.choice import restrict
from tpu_grpo.rollout.grammar import Bitmask, Cursor, Grammar
from tpu_grpo.rollout.vllm.protocols import notes_of


class RunnerGrammars:
    """Wraps the runner's `sample_tokens`, to mask the logits of each request that has a grammar."""

    def __init__(self, runner: Any) -> None:
        if runner.scheduler_config.async_scheduling or runner.speculative_config or runner.enable_continue_decode:
            raise InputError(
                "A grammar needs each token before the next is sampled. "
                "Turn off vLLM's async scheduling, speculative decoding and continued decoding."
            )
        self._runner, self._sample_tokens = runner, runner.sample_tokens
        self._grammars: list[Grammar] = []
        self._cursors: dict[str, Cursor] = {}
        runner.sample_tokens = self._masked

    def number(self, grammar: Grammar) -> int:
        """What stands for the grammar in a request's notes."""
        if grammar not in self._grammars:
            self._grammars.append(grammar)
        return self._grammars.index(grammar)

    def _masked(self, grammar_output: Any) -> Any:
        state = self._runner.execute_model_state
        masks = {} if state is None else self._next_masks(state.logits_indices_selector)
        if masks:
            words = math.ceil(state.logits.shape[1] / 32)  # the engine may pad the vocabulary
            allowed = np.full((len(state.logits), words), 0xFFFFFFFF, np.uint32)
            for row, mask in masks.items():
                allowed[row, : len(mask)] = mask
                allowed[row, len(mask) :] = 0
            state.logits = jax.jit(restrict, out_shardings=state.logits.sharding)(state.logits, allowed)
        return self._sample_tokens(grammar_output)

    def _next_masks(self, order: Any) -> dict[int, Bitmask]:
        """Brings each request's cursor up to date, and gives its mask by its row of the logits."""
        cursors, masks = {}, {}
        for request_id, index in self._runner.input_batch.req_id_to_index.items():
            request = self._runner.requests[request_id]
            number = notes_of(request).grammar
            if number is None:
                continue
            cursor = self._cursors.get(request_id) or self._grammars[number].cursor()
            for token in request.output_token_ids[cursor.length :]:
                cursor.advance(token)
            cursors[request_id] = cursor
            row = index if order is None else int(order[index])
            masks[row] = cursor.allowed()
        self._cursors = cursors
        return masks
