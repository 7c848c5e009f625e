"""Which tasks a run trains on, and which it holds out. No JAX."""

import hashlib
import re
from collections.abc import Sequence

from tpu_grpo.config.schema import Data, Eval
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.system import terminal
from tpu_grpo.tasks.preparing import ReadyTask, TaskPreparer
from tpu_grpo.tasks.reading import read_tasks, select_tasks


def read_data(data: Data, held_out: Eval) -> tuple[list[Task], list[Task]]:
    """The training tasks and the held-out ones."""
    tasks = read_tasks(data.path, prompt_column=data.prompt_column, split=data.split, subset=data.subset)
    if data.task_ids is not None:
        tasks = select_tasks(tasks, data.task_ids)
    eval_tasks = []
    if held_out.path:
        subset = held_out.subset or (data.subset if held_out.path == data.path else None)
        try:
            eval_tasks = read_tasks(
                held_out.path, prompt_column=data.prompt_column, split=held_out.split, subset=subset
            )
        except InputError as error:
            raise InputError(re.sub(r"(?<= )data\.(path|split|subset)\b", r"eval.\1", str(error))) from error
    elif held_out.holdout:
        tasks, eval_tasks = _hold_out(tasks, held_out.holdout)
    return tasks, eval_tasks[: held_out.max_tasks]


def usable_eval_tasks(
    eval_tasks: Sequence[Task], trained_on: Sequence[Task], preparer: TaskPreparer
) -> list[ReadyTask]:
    """The held-out tasks that fit, with a warning for those that do not, or that training also sees."""
    if not eval_tasks:
        return []
    usable = [ready for ready in map(preparer.prepare, eval_tasks) if ready is not None]
    if not usable:
        raise InputError("Every evaluation prompt is longer than rollout.max_prompt_tokens. Raise that limit.")
    too_long = len(eval_tasks) - len(usable)
    if too_long:
        terminal.warn(f"{too_long} evaluation prompts are longer than rollout.max_prompt_tokens, and left out.")
    held_out = [_prompt_text(ready.task) for ready in usable]
    seen = set(held_out).intersection(map(_prompt_text, trained_on))
    overlap = [ready.task.id for ready, prompt in zip(usable, held_out, strict=True) if prompt in seen]
    if overlap:
        terminal.warn(
            f"{len(overlap)} of {len(usable)} evaluation prompts also occur in training (the first is task "
            f"{overlap[0]}), so the evaluation may flatter the model."
        )
    return usable


def _hold_out(tasks: Sequence[Task], count: int) -> tuple[list[Task], list[Task]]:
    if count >= len(tasks):
        raise InputError(
            f"eval.holdout ({count}) leaves none of the {len(tasks)} tasks to train on. "
            "Lower it, or set eval.holdout=null."
        )
    # By a hash of the id: files are often sorted by topic or difficulty, so the last rows are no sample.
    ranked = sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())
    held_out = ranked[:count]
    held_out_ids = {task.id for task in held_out}
    return [task for task in tasks if task.id not in held_out_ids], held_out


def _prompt_text(task: Task) -> str:
    """The contents of its messages, with all white space alike."""
    contents = " ".join(str(message.get("content")) for message in task.messages)
    return " ".join(contents.split())
