"""The reward functions that a config can name without writing any code."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tpu_grpo.errors import InputError
from tpu_grpo.rewards.equality import same_value
from tpu_grpo.rewards.final_answers import last_value, marked_answer, plain_text
from tpu_grpo.tasks import gym_sets
from tpu_grpo.tasks.columns import is_blank
from tpu_grpo.tasks.thinking import after_thinking, missing_opening

STARTS_IN_THINKING = "starts_in_thinking"  # The column that is true where the chat template has opened a <think>.


def math_answer(
    prompts: Sequence[str], completions: Sequence[str], answer: Sequence[object], **columns: Any
) -> list[float | None]:
    """1.0 where the completion's final answer equals the row's, else 0.0; None for a row with no answer."""
    opened = columns.get(STARTS_IN_THINKING) or [False] * len(completions)
    return _grade(prompts, list(map(after_thinking, completions, map(bool, opened))), answer, _is_right)


def exact_match(
    prompts: Sequence[str], completions: Sequence[str], answer: Sequence[object], **columns: Any
) -> list[float | None]:
    """1.0 where the completion is the answer, apart from surrounding space; None for a row with no answer."""
    return _grade(prompts, completions, answer, lambda _, completion, text: completion.strip() == text)


def regex_format(
    prompts: Sequence[str], completions: Sequence[str], pattern: str, **columns: Sequence[object]
) -> list[float]:
    """1.0 where the pattern occurs in the completion, else 0.0. A dot also matches a line break.

    Where the prompt has opened the thinking, the completion also counts with that tag before it.
    """

    def matches(completion: str, opened: object) -> bool:
        starts = [""]
        if opened:
            tag = missing_opening(completion)
            starts += [tag, tag + "\n"]
        return any(re.search(pattern, start + completion, re.DOTALL) for start in starts)

    opened = columns.get(STARTS_IN_THINKING) or [False] * len(completions)
    return list(map(float, map(matches, completions, opened)))


def overlong_penalty(completion_ids: Sequence[Sequence[int]], limit: int, buffer: int) -> list[float]:
    """DAPO's soft overlong penalty: 0, then falling evenly over the last `buffer` tokens to -1 at `limit`."""
    return [max(min((limit - buffer - len(ids)) / buffer, 0.0), -1.0) for ids in completion_ids]


def reasoning_gym(
    prompts: Sequence[str],
    completions: Sequence[str],
    answer: Sequence[object],
    metadata: Sequence[object],
    gym_set: Sequence[str | None] | None = None,
    starts_in_thinking: Sequence[bool | None] | None = None,
) -> list[float]:
    """reasoning-gym's score of the last `<answer>` after any thinking, or with no such tag, of all that text."""
    paths = gym_set or [None] * len(completions)
    opened = starts_in_thinking or [False] * len(completions)
    replies = map(after_thinking, completions, map(bool, opened))
    scores = []
    for question, reply, wanted, details, path in zip(prompts, replies, answer, metadata, paths, strict=True):
        entries = gym_sets.gym_set(path or _default_path(details))
        entry = {"question": question, "answer": wanted, "metadata": details}
        scores.append(float(entries.score_answer(_given_answer(reply), entry)))
    return scores


def alternatives(answer: object) -> list[object]:
    """The values that a row's answer accepts: itself, or those of its list. Missing and blank ones are left out."""
    if isinstance(answer, list | tuple):
        return [value for each in answer for value in alternatives(each)]
    return [] if is_blank(answer) else [answer]


def _grade(
    prompts: Sequence[str], completions: Sequence[str], answers: Sequence[object], same: Callable[[str, str, str], bool]
) -> list[float | None]:
    scores: list[float | None] = []
    for prompt, completion, accepted in zip(prompts, completions, map(alternatives, answers), strict=True):
        for value in accepted:
            if isinstance(value, dict):
                raise TypeError(f"the answer {value!r:.60} is not text, a number or a list of them")
        right = any(same(prompt, completion, str(value).strip()) for value in accepted)
        scores.append(float(right) if accepted else None)
    return scores


def _is_right(question: str, completion: str, answer: str) -> bool:
    if completion == answer:
        return True
    question, completion, answer = map(plain_text, (str(question), completion, after_thinking(answer)))
    attempt = marked_answer(completion)
    return same_value(marked_answer(answer) or answer, last_value(completion) if attempt is None else attempt, question)


def _default_path(metadata: object) -> str:
    """A row that came another way names only its set, whose default options then score it."""
    if not isinstance(metadata, Mapping) or not metadata.get("source_dataset"):
        raise InputError(f"a row's `metadata` is {metadata!r:.60}, and reasoning-gym's own has a `source_dataset`")
    return gym_sets.GYM_PREFIX + metadata["source_dataset"]


def _given_answer(reply: str) -> str:
    from reasoning_gym.utils import extract_answer

    tagged = extract_answer(reply)
    return reply if tagged is None else tagged
