"""Remembers the sampler's logprobs, so that they can be asked for by their tokens."""

from collections import OrderedDict
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpu_grpo.rollout.requests import Sample
from tpu_grpo.rollout.tunix.padding import length_mask, mask_extent, pad_logprobs

MAX_SAMPLES = 65_536
"""Bounds the ledger's memory for a caller that samples on and on without a weight sync."""


class Ledger:
    """Holds the latest `MAX_SAMPLES` distinct samples. Prompts may be padded on the left, completions on the right."""

    def __init__(self, pad_ids: Collection[int]) -> None:
        self._pad_ids = list(pad_ids)
        self._by_prompt: dict[bytes, dict[bytes, Sample]] = {}
        self._age: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()

    def clear(self) -> None:
        """Forgets every sample, as is due when the weights change."""
        self._by_prompt.clear()
        self._age.clear()

    def record(self, prompt: ArrayLike, sample: Sample, *, replace: bool) -> None:
        """Keeps a sample. If the same tokens are there already, only `replace` overwrites their logprobs."""
        prompt_key, completion_key = self._prompt_key(prompt), sample.tokens.tobytes()
        key = prompt_key, completion_key
        if replace or key not in self._age:
            self._by_prompt.setdefault(prompt_key, {})[completion_key] = sample
        self._age[key] = None
        self._age.move_to_end(key)
        if len(self._age) > MAX_SAMPLES:
            (prompt_key, completion_key), _ = self._age.popitem(last=False)
            del self._by_prompt[prompt_key][completion_key]
            if not self._by_prompt[prompt_key]:
                del self._by_prompt[prompt_key]

    def lookup(self, prompts: ArrayLike, completions: ArrayLike, mask: ArrayLike | None) -> NDArray[np.float32]:
        """The logprobs of padded rows as `[B, T]`, 0 where masked. A row that is not held is a ValueError."""
        prompts, completions = np.asarray(prompts, np.int32), np.asarray(completions, np.int32)
        if prompts.ndim != 2 or completions.ndim != 2 or len(prompts) != len(completions):
            raise ValueError(
                f"Expected tokens of shapes [B, P] and [B, T], not {prompts.shape} and {completions.shape}."
            )
        if mask is not None and np.shape(mask) != completions.shape:
            raise ValueError(f"completion_mask has shape {np.shape(mask)}, and the tokens {completions.shape}.")
        extents = mask_extent(~np.isin(completions, self._pad_ids) if mask is None else mask)
        rows = [
            self._find(i, *row, mask is not None)
            for i, row in enumerate(zip(prompts, completions, extents, strict=True))
        ]
        if mask is None:
            mask = length_mask([len(row) for row in rows], completions.shape[1])
        return pad_logprobs(rows, mask)

    def _find(self, index: int, prompt: NDArray, completion: NDArray, extent: int, masked: bool) -> NDArray:
        if masked and not extent:
            return np.empty(0, np.float32)
        candidates = self._by_prompt.get(self._prompt_key(prompt), {})
        row, wanted = completion.tobytes(), completion[:extent].tobytes()
        # Longest first: where the padding is the stop token, the sampled stop token looks like padding.
        for key in sorted((key for key in candidates if key.startswith(wanted)), key=len, reverse=True):
            if row.startswith(key):
                return candidates[key].logprobs
        if masked:  # the mask may stop short of the sample's end
            for key, sample in candidates.items():
                if key.startswith(wanted):
                    return sample.logprobs
        raise ValueError(
            f"Row {index} is not among the rows sampled since the last weight sync (the latest "
            f"{MAX_SAMPLES} are kept), so the sampler has no logprobs for it. Pass the tokens that "
            "generate returned, before the next sync, with a mask that covers only those; to score other "
            "tokens, use completion_logprobs."
        )

    def _prompt_key(self, prompt: ArrayLike) -> bytes:
        ids = np.asarray(prompt, np.int32)
        past_padding = np.logical_or.accumulate(~np.isin(ids, self._pad_ids))
        return ids[past_padding].tobytes()
