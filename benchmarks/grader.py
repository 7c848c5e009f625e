"""Measures `math_answer` on GSM8K's published verdicts and on MATH-500's answers. See docs/data-and-rewards.md."""

import argparse
import json
import random
import re
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

from tpu_grpo import math_answer

FORMS = {
    "boxed": "So it is $\\boxed{ANSWER}$.",
    "tags": "<think>It may be 7.</think>\n<answer>ANSWER</answer>",
    "hashes": "That takes 2 steps.\n#### ANSWER",
    "label": "That takes 2 steps.\nAnswer: ANSWER",
    "sentence": "After 2 steps, the answer is $ANSWER$.",
}
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]", re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grader", description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with test.jsonl and example_model_solutions.jsonl")
    parser.add_argument("math500", type=Path, help="MATH-500's test.jsonl")
    arguments = parser.parse_args()
    print(json.dumps({"gsm8k": gsm8k(arguments.gsm8k), "math500": math500(arguments.math500)}, indent=2))


def gsm8k(folder: Path) -> dict[str, int]:
    """How many of the published model solutions get their published verdict."""
    answers = {row["question"]: row["answer"] for row in _rows(folder / "test.jsonl")}
    agreed = []
    for row in _rows(folder / "example_model_solutions.jsonl"):
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            agreed.append(_paid([attempt["solution"]], [answers[row["question"]]]) == attempt["is_correct"])
    return {"agreed": sum(agreed), "of": len(agreed)}


def math500(path: Path) -> dict[str, Any]:
    """In each form, how many answers are paid against themselves, and against another problem's answer.

    Problems often share an answer such as 2, so the shuffle pairs each answer with one that is written otherwise.
    """
    rows = _rows(path)
    answers = [row["answer"] for row in rows]
    rng = random.Random(0)
    others = [rng.choice([other for other in answers if other != answer]) for answer in answers]
    results: dict[str, Any] = {"published solutions": _paid([row["solution"] for row in rows], answers)}
    for name, form in FORMS.items():
        completions = [form.replace("ANSWER", answer) for answer in answers]
        results[name] = {"right": _paid(completions, answers), "shuffled": _paid(completions, others)}
    return results | {"own longest formula": _restated(rows), "paid for another answer": _confused(answers)}


def _restated(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The problems that pay for their own longest formula, in a box."""
    tried, paid = 0, []
    for row in rows:
        if formulas := ["".join(groups) for groups in _FORMULA.findall(row["problem"])]:
            tried += 1
            longest = max(formulas, key=len)
            if math_answer([row["problem"]], [f"\\boxed{{{longest}}}"], [row["answer"]]) == [1]:
                paid.append(f"{longest} for {row['answer']}")
    return {"paid": len(paid), "of": tried, "which": paid}


def _confused(answers: Sequence[str]) -> dict[str, Any]:
    """Every answer, in a box, against every answer that is written otherwise."""
    distinct = sorted(set(answers))
    paid = [pair for pair in permutations(distinct, 2) if _paid([f"\\boxed{{{pair[0]}}}"], [pair[1]])]
    which = [f"{attempt} for {answer}" for attempt, answer in paid]
    return {"paid": len({attempt for attempt, _ in paid}), "of": len(distinct), "which": which}


def _paid(completions: Sequence[str], answers: Sequence[str]) -> int:
    return math_answer([""] * len(answers), completions, answers).count(1.0)


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
