"""Makes tasks ready to sample: tokenises each prompt once, passes over one that is too long, and runs the task hook."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tpu_grpo.records import Task
from tpu_grpo.system import terminal
from tpu_grpo.tasks.history import History, TaskHook
from tpu_grpo.tasks.prompts import PromptBuilder


@dataclass(frozen=True, slots=True)
class ReadyTask:
    """A task with the token ids of its prompt."""

    task: Task
    prompt: list[int]


@dataclass(frozen=True)
class TaskPreparer:
    """Training and evaluation share one, so that they treat a task alike."""

    prompts: PromptBuilder
    max_prompt_tokens: int
    hook: TaskHook | None = None

    def prepare(self, task: Task) -> ReadyTask | None:
        """None if the prompt is too long. Cutting it would change the question."""
        prompt = self.prompts.encode_unless_huge(task, self.max_prompt_tokens)
        if prompt is None or len(prompt) > self.max_prompt_tokens:
            return None
        return ReadyTask(task, prompt)

    def first(self, tasks: Iterable[Task], count: int) -> list[ReadyTask]:
        """The first `count` tasks that fit, or fewer."""
        fitting = (ready for ready in map(self.prepare, tasks) if ready is not None)
        return list(itertools.islice(fitting, count))

    def length(self, task: Task) -> int | None:
        """The prompt's tokens, or None if it is so far over the limit that they were not all counted."""
        prompt = self.prompts.encode_unless_huge(task, self.max_prompt_tokens)
        return None if prompt is None else len(prompt)

    def hooked(
        self, tasks: Sequence[ReadyTask], history: History, seed: tuple[int, ...], first: int = 0
    ) -> list[ReadyTask]:
        """What the hook makes of these tasks, numbered from `first`. Where that is too long, the plain task stands."""
        if self.hook is None:
            return list(tasks)
        results, too_long = [], 0
        for index, plain in enumerate(tasks, first):
            task = self.hook(plain.task, history, (*seed, index))
            ready = ReadyTask(task, plain.prompt) if task.messages == plain.task.messages else self.prepare(task)
            if ready is None:
                too_long += 1
            results.append(ready or plain)
        if too_long:
            terminal.warn(
                f"{too_long} prompts from data.task_hook exceed rollout.max_prompt_tokens, and were not used."
            )
        return results
