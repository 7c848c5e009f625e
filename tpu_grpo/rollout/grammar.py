"""Constrained decoding with llguidance. Both samplers and the trainer take their masks from here. Host code."""

import json
import math
from collections.abc import Iterable, Mapping

import llguidance
import numpy as np
from numpy.typing import NDArray

from tpu_grpo.errors import InputError, RunError
from tpu_grpo.protocols import Tokenizer

type Bitmask = NDArray[np.uint32]
"""Bit `t % 32` of word `t // 32` says whether token t is allowed."""


def mask_words(vocab_size: int) -> int:
    """The length of one bitmask."""
    return math.ceil(vocab_size / 32)


def all_allowed(shape: tuple[int, ...], words: int) -> Bitmask:
    """An array of bitmasks that forbid nothing."""
    return np.full((*shape, words), 0xFFFFFFFF, np.uint32)


class Grammar:
    """A regex or a JSON schema that each reply must match, and then end with a stop token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: Iterable[int],
        *,
        regex: str | None = None,
        json_schema: Mapping[str, object] | None = None,
    ) -> None:
        from llguidance.hf import from_tokenizer  # imports Transformers, which takes seconds

        key = "rollout.regex" if regex else "rollout.json_schema"
        self.words = mask_words(vocab_size)
        self.stop_ids = sorted(stop_ids)
        try:
            if not self.stop_ids:
                raise ValueError("the model has no stop token")
            vocabulary = from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), self.stop_ids)
            if regex:
                source = llguidance.LLMatcher.grammar_from_regex(regex)
            else:  # A small model that may write any white space often writes nothing else.
                spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
                source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(json_schema), spacing)  # type: ignore[arg-type]
            failed, problems = llguidance.LLMatcher.validate_grammar_with_warnings(source, vocabulary)
            if failed or problems:
                raise ValueError("; ".join(problems))
            self._start = llguidance.LLMatcher(vocabulary, source, log_level=0)
            self.cursor().allowed()
        except (ValueError, RunError) as error:
            raise InputError(f"{key} cannot be applied with this model's tokenizer: {error}") from error

    def cursor(self) -> "Cursor":
        """A new cursor at the start of a reply."""
        return Cursor(self._start.deep_copy(), self.words)


class Cursor:
    """A place in one reply."""

    def __init__(self, matcher: llguidance.LLMatcher, words: int) -> None:
        self._matcher, self._words = matcher, words
        self.length = 0

    def allowed(self) -> Bitmask:
        """The tokens that may come next. Raises RunError if there is none."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._words]
        # After an error llguidance allows only a stop token, which would look like a finished reply.
        if self._matcher.is_error() or not mask.any():
            raise RunError(f"The grammar allows no token here. {self._matcher.get_error()[:300]}")
        return mask

    def advance(self, token: int) -> None:
        """Moves past a sampled token. Raises RunError if the grammar forbids it."""
        if not self._matcher.is_stopped() and not self._matcher.consume_token(int(token)):
            raise RunError(f"Token {token} was sampled where the grammar forbids it. {self._matcher.get_error()[:300]}")
        self.length += 1
