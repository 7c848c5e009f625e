"""Times the work that the host does while the chips wait: keeping a long episode's turns, and grading odd text."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tpu_grpo.episodes.session import Session
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.models.source import describe_model
from tpu_grpo.records import Task
from tpu_grpo.rewards.builtin import math_answer
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.tasks.prompts import PromptBuilder

DEGENERATE = (
    *("9", "1,", "1 ", "$", "\\(", "\\boxed{", "#### a\n", "1e999"),
    *("<answer>", "Answer:", "\\boxed{1}", "a", "ab ", "\ud83d", " "),
)
"""What a collapsed model may repeat until its token limit."""

_ONE_LINE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def play(prompts: PromptBuilder, reply: list[int], turns: int, resends: bool) -> Session:
    """An episode with no model. An agent `resends` the whole conversation, and an environment only its observation."""
    sample = Sample(np.array(reply, np.int32), np.zeros(len(reply), np.float32), "stop", True)
    observation = {"role": "user", "content": "o" * 45}
    session = Session(Task("0", [observation]), prompts, Limits(10**6, 10**6), lambda *_: sample)
    session.answer([observation])
    for _ in range(turns - 1):
        if resends:
            session.answer([*session.messages, observation])
        else:
            session.follow(observation)
    return session


def grade_repeated(unit: str, count: int) -> list[float | None]:
    """The grades of a text that only repeats the unit, bare and in a box."""
    return math_answer(["", ""], [unit * count, f"\\boxed{{{unit * count}}}"], ["18", "18"])


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def main() -> None:
    """Prints two Markdown tables, in seconds of one core."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--template", type=Path, metavar="FILE", help="a chat template, in place of a one-line one")
    file = parser.parse_args().template
    _, tokenizer = describe_model("toy")
    assert tokenizer is not None and tokenizer.eos_token_id is not None
    tokenizer.chat_template = file.read_text() if file else _ONE_LINE
    prompts, reply = PromptBuilder(tokenizer), [*tokenizer.encode("a" * 49), tokenizer.eos_token_id]
    play(prompts, reply, 2, resends=True)  # compiles the template
    print("| Turns | An environment | An agent |\n|---|---|---|")
    for turns in (10, 100, 200):
        environment, agent = (_seconds(play, prompts, reply, turns, resends) for resends in (False, True))
        print(f"| {turns} | {environment:.3f} | {agent:.3f} |")
    print("\n| Repeated | 10,000 times | 40,000 times |\n|---|---|---|")
    for unit in DEGENERATE:
        few, many = (_seconds(grade_repeated, unit, count) for count in (10_000, 40_000))
        print(f"| `{unit!a}` | {few:.3f} | {many:.3f} |")


if __name__ == "__main__":
    main()
