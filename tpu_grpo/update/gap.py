"""The check that the trainer's logprobs are the sampler's. Host code."""

from collections.abc import Sequence

import numpy as np

from tpu_grpo.errors import RunError
from tpu_grpo.update.minibatches import MiniBatch

GAP_LIMITS = {"float32": 2e-3, "bfloat16": 0.08}
"""Nats a token, on average. Rounding stays well below these; a wrong mask or RoPE base goes above."""


def check_gap(minibatches: Sequence[MiniBatch], limit: float) -> dict[str, float]:
    """The gap's metrics, over mini-batches that hold their old logprobs. A mean above `limit` stops the run."""
    logp = np.concatenate([part.scored([terms.old_logp for terms in part.terms]) for part in minibatches])
    sampler_logp = np.concatenate([part.scored([rows.sampler_logp for rows in part.rows]) for part in minibatches])
    gap = np.abs(logp - sampler_logp)
    if not gap.mean() <= limit:
        raise RunError(
            f"The sampler and the trainer disagree by {gap.mean():.3g} nats a token on average (largest "
            f"{gap.max():.3g}, over {gap.size} tokens); the limit is {limit:g}. No update was "
            "applied. Likely causes: the sampler has stale or unmapped weights; it uses another "
            "temperature, top-k or top-p; the two read the model's config (RoPE, dtype) differently; or, "
            "if the gap is nan, the weights have diverged. To accept the gap, raise rl.max_logprob_gap."
        )
    return {
        "logprob_gap/mean": float(gap.mean()),
        "logprob_gap/max": float(gap.max()),
        "logprob_gap/tokens": gap.size,
    }
