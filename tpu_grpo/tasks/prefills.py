"""A prompt's last assistant message: the start of a reply for the model to continue, or a whole answer by mistake."""

import re
from collections.abc import Iterable, Iterator

from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.system import terminal
from tpu_grpo.tasks.columns import VERL_ANSWER, value_at
from tpu_grpo.tasks.thinking import leaves_thinking_open

_OPEN_ENDING = re.compile(r"(<\w+>|[:=,({\[])\Z")
_FINAL_ANSWER = re.compile(r"\\boxed\{.+\}|</answer>|^#### *\S+\s*\Z", re.MULTILINE)
_ANSWER_NAME = re.compile(r"answer|solution|truth|target|label", re.IGNORECASE)
_HOW_TO_MARK = 'If the model is to continue it, give that message the key "prefix": true.'


def prefill(task: Task) -> str | None:
    """The start of the reply, if the task's last message is the assistant's."""
    last = task.messages[-1]
    return last["content"] if last["role"] == "assistant" else None


def refuse_whole_answer(task: Task, column: str) -> None:
    """Raises where the last message is the assistant's and seems to be the answer, as in data for supervised tuning."""
    if not _may_be_whole(task):
        return
    text, answers = task.messages[-1]["content"], list(_answers(task))
    shows_one = any(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text) for answer in answers)
    if shows_one or not answers or _FINAL_ANSWER.search(text) or task.messages[-1].get("tool_calls"):
        raise InputError(
            f"{column!r} ends with an assistant message, which would show the model its answer. "
            f"Move that message to another column. {_HOW_TO_MARK}"
        )


def warn_of_whole_answers(tasks: Iterable[Task]) -> None:
    """One warning for the last assistant messages that neither break off nor show the row's answer."""
    doubtful = list(filter(_may_be_whole, tasks))
    if doubtful:
        ending = doubtful[0].messages[-1]["content"][-60:]
        terminal.warn(
            f"{len(doubtful):,} prompts end with an assistant message that may be a whole reply, and the model will "
            f"continue it. The first is task {doubtful[0].id!r}, which ends {ending!r}. If it is an answer, move it to "
            f"another column. {_HOW_TO_MARK}"
        )


def _may_be_whole(task: Task) -> bool:
    text = prefill(task)
    if text is None or task.messages[-1].get("prefix") is True:
        return False
    if task.messages[-1].get("tool_calls"):
        return True
    if leaves_thinking_open(text) or not text.strip():
        return False
    breaks_off = _OPEN_ENDING.search(text.rstrip()) or text.count("```") % 2
    return bool(_FINAL_ANSWER.search(text)) or not breaks_off


def _answers(task: Task) -> Iterator[str]:
    values = [value for name, value in task.columns.items() if _ANSWER_NAME.search(name)]
    for value in [*values, value_at(task.columns, VERL_ANSWER)]:
        for each in value if isinstance(value, list | tuple) else [value]:
            text = "" if each is None else str(each).strip(" \n$")
            if text:
                yield text
