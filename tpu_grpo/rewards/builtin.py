"""The reward functions that a config can name without writing any code."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from tpu_grpo.rewards.final_answers import MAX_ANSWER_CHARS, final_answer, plain_number
from tpu_grpo.rewards.math_process import MathProcess

_MATH_VERIFY = MathProcess()
# As European spreadsheets write 12.5. With three digits after it, the comma separates thousands.
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d\d?)$")


def math_answer(
    prompts: Sequence[str], completions: Sequence[str], answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    r"""1.0 where the completion's final answer equals the row's, else 0.0; None for a row with no answer.

    Both are read from `#### x`, `\boxed{x}` or the last number.
    """
    return _grade(completions, answer, _same_value)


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


def _same_value(completion: str, answer: str) -> bool:
    if completion.strip() == answer:
        return True
    gold, attempt = final_answer(answer, is_reference=True) or answer, final_answer(completion)
    if not attempt or attempt in (gold, answer):
        return bool(attempt)
    if max(len(attempt), len(gold)) > MAX_ANSWER_CHARS:
        return False
    gold_number, number = plain_number(_DECIMAL_COMMA.sub(r"\1.\2", gold)), plain_number(attempt)
    if gold_number and number:
        return gold_number.matches(number)
    return _MATH_VERIFY.equal(gold, attempt)
