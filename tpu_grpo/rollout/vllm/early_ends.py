"""Ends a vLLM request once its caller needs no more of the reply.

vLLM's own stop strings read the text by other rules than ours, so ours takes their place: a request's detokenizer is
what tells the engine of a stop string, and the engine then hands back the reply and frees its row.
"""

from typing import Any

import numpy as np

from tpu_grpo.rollout.requests import CanEnd

_TOKENS_BETWEEN_CHECKS = 8  # a check decodes text on the host, while the chips wait


class EarlyEnds:
    """Put a request's rule in `rules`, under the request's name, before the engine gets the request."""

    def __init__(self, engine: Any) -> None:
        self.rules: dict[str, CanEnd] = {}
        self._outputs = engine.output_processor
        self._add_request = self._outputs.add_request
        self._outputs.add_request = self._add_watched

    def _add_watched(self, request: Any, *arguments: Any, **options: Any) -> None:
        self._add_request(request, *arguments, **options)
        state = self._outputs.request_states[request.request_id]
        can_end = self.rules.get(state.external_req_id)
        if can_end:
            state.detokenizer = _WatchedDetokenizer(state.detokenizer, can_end, state.max_tokens_param)


class _WatchedDetokenizer:
    """vLLM's detokenizer, which also reports a stop when `can_end` allows one."""

    def __init__(self, detokenizer: Any, can_end: CanEnd, max_tokens: int) -> None:
        self._detokenizer, self._can_end = detokenizer, can_end
        self._ids = np.empty(max_tokens, np.int32)
        self._length = self._checked = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._detokenizer, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        """Takes a step's tokens, and returns the reason to stop, if there is one."""
        start, self._length = self._length, self._length + len(new_token_ids)
        self._ids[start : self._length] = new_token_ids
        reason = self._detokenizer.update(new_token_ids, stop_terminated)
        unchecked = self._length - self._checked
        if reason or unchecked < _TOKENS_BETWEEN_CHECKS:
            return reason
        self._checked = self._length
        return "can_end" if self._can_end(self._ids[: self._length], unchecked) else None
