"""What each episode's tokens weigh in the loss, fixed over their whole mini-batch before anything is packed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tpu_grpo.records import Episode


def token_weights(
    episodes: Sequence[Episode], loss: str, max_completion_tokens: int, mask_truncated: bool
) -> NDArray[np.float64]:
    """The weight of one sampled token of each episode. A masked episode leaves the denominators too."""
    lengths = np.array([0 if mask_truncated and e.truncated else e.num_sampled for e in episodes])
    counted = lengths > 0
    denominator = {
        "grpo": counted.sum() * lengths,
        "gspo": counted.sum() * lengths,
        "dapo": lengths.sum(),
        "cispo": lengths.sum(),
        "dr_grpo": counted.sum() * max_completion_tokens,
    }[loss]
    return np.where(counted, 1 / np.maximum(denominator, 1), 0.0)


def episodes_to_compute(
    needed: NDArray[np.bool_], has_tokens: NDArray[np.bool_], num_generations: int
) -> NDArray[np.intp]:
    """The needed episodes, and at least one whole group, so that every step measures the logprob gap."""
    groups = needed.reshape(-1, num_generations).copy()
    # The group with the most needed episodes costs least to complete. One with no tokens measures nothing.
    measurable = has_tokens.reshape(groups.shape).any(axis=1)
    merit = groups.sum(axis=1) + np.where(measurable, 1, 0)
    groups[merit.argmax()] = True
    return np.flatnonzero(groups)
