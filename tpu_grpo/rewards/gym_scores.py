"""The built-in reward that lets reasoning-gym score its own tasks."""

from collections.abc import Mapping, Sequence

from tpu_grpo.errors import InputError
from tpu_grpo.tasks import gym_sets
from tpu_grpo.tasks.thinking import after_thinking


def reasoning_gym(
    prompts: Sequence[str],
    completions: Sequence[str],
    answer: Sequence[object],
    metadata: Sequence[object],
    gym_set: Sequence[str | None] | None = None,
    starts_in_thinking: Sequence[bool | None] | None = None,
) -> list[float]:
    """The library's score of the last `<answer>` after any thinking, or with no such tag, of all that text."""
    paths = gym_set or [None] * len(completions)
    opened = starts_in_thinking or [False] * len(completions)
    replies = map(after_thinking, completions, map(bool, opened))
    scores = []
    for question, reply, wanted, details, path in zip(prompts, replies, answer, metadata, paths, strict=True):
        entries = gym_sets.gym_set(path or _default_path(details))
        entry = {"question": question, "answer": wanted, "metadata": details}
        scores.append(float(entries.score_answer(_given_answer(reply), entry)))
    return scores


def _default_path(metadata: object) -> str:
    """A row that came another way names only its set, whose default options then score it."""
    if not isinstance(metadata, Mapping) or not metadata.get("source_dataset"):
        raise InputError(f"a row's `metadata` is {metadata!r:.60}, and reasoning-gym's own has a `source_dataset`")
    return gym_sets.GYM_PREFIX + metadata["source_dataset"]


def _given_answer(reply: str) -> str:
    from reasoning_gym.utils import extract_answer

    tagged = extract_answer(reply)
    return reply if tagged is None else tagged
