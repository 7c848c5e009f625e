"""The reward functions that a config can name without writing any code."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from tpu_grpo.rewards.equality import same_value
from tpu_grpo.rewards.final_answers import after_thinking, final_answer

STARTS_IN_THINKING = "starts_in_thinking"  # The column that is true where the chat template has opened a <think>.


def math_answer(
    prompts: Sequence[str], completions: Sequence[str], answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    """1.0 where the completion's final answer equals the row's, else 0.0; None for a row with no answer."""
    opened = columns.get(STARTS_IN_THINKING) or [False] * len(completions)
    return _grade(list(map(after_thinking, completions, opened)), answer, _is_right)


def exact_match(
    prompts: Sequence[str], completions: Sequence[str], answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    """1.0 where the completion is the answer, apart from surrounding space; None for a row with no answer."""
    return _grade(completions, answer, lambda completion, text: completion.strip() == text)


def regex_format(prompts: Sequence[str], completions: Sequence[str], pattern: str, **columns: Any) -> list[float]:
    """1.0 where the pattern occurs in the completion, else 0.0. A dot also matches a line break."""
    return [float(re.search(pattern, completion, re.DOTALL) is not None) for completion in completions]


def _grade(completions: Sequence[str], answers: Sequence[Any], same: Callable[[str, str], bool]) -> list[float | None]:
    return [
        float(any(same(completion, text) for text in accepted)) if (accepted := _accepted(answer)) else None
        for completion, answer in zip(completions, answers, strict=True)
    ]


def _accepted(answer: Any) -> list[str]:
    """The texts that count as right. A list holds alternatives."""
    if isinstance(answer, list | tuple):
        return [text for each in answer for text in _accepted(each)]
    if isinstance(answer, dict):
        raise TypeError(f"the answer {answer!r:.60} is not text, a number or a list of them")
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return []
    return [text] if (text := str(answer).strip()) else []


def _is_right(completion: str, answer: str) -> bool:
    reference = final_answer(after_thinking(answer), is_reference=True)
    return completion == answer or same_value(reference, final_answer(completion))
