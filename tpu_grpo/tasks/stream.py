"""Drawing tasks: the order in which training meets them, each with its prompt's ids and as the task hook makes it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_grpo.errors import InputError
from tpu_grpo.records import Group, Task
from tpu_grpo.system import hosts, terminal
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


class TaskStream:
    """Epoch after epoch, each in an order fixed by the seed, so that `position` and `history` say what comes next."""

    def __init__(
        self,
        tasks: Sequence[Task],
        preparer: TaskPreparer,
        seed: int,
        shuffle: bool,
        history: History,
        position: int,
        keep_rate: float | None = None,
    ) -> None:
        self._tasks, self._preparer, self._seed, self._shuffle = tasks, preparer, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(tasks))
        self.history, self.position = history, position
        self.keep_rate = keep_rate
        """The share of its groups that dynamic sampling has kept of late. It says how far to draw ahead."""
        self._marks = [position]  # at the start of the step, and after each of its draws

    def draw(self, count: int, hook_seed: tuple[int, ...]) -> list[ReadyTask]:
        """The step's next `count` tasks whose prompts fit, as the hook makes them."""
        tasks: list[ReadyTask] = []
        first = len(self._marks) - 1
        while len(tasks) < count:
            ready = self._preparer.prepare(self._next())
            if ready is not None:
                tasks.append(ready)
                self._marks.append(self.position)
            elif self.position - self._marks[-1] >= 2 * len(self._tasks):
                raise InputError("Every prompt is longer than rollout.max_prompt_tokens. Raise that limit.")
        if self._preparer.hook is None:
            return tasks
        # The user's code need not be deterministic, so one host runs it for all.
        return hosts.on_leader(lambda: self._preparer.hooked(tasks, self.history, hook_seed, first))

    def end_step(self, used: int) -> int:
        """Leaves all but the step's first `used` tasks for the next. Returns how many long prompts lay among those."""
        start, self.position = self._marks[0], self._marks[used]
        self._marks = [self.position]
        return self.position - start - used

    def remember(self, groups: Sequence[Group]) -> None:
        """Adds a step's scored groups to the history, if there is a hook to read it."""
        if self._preparer.hook:
            self.history.record(groups)

    def _next(self) -> Task:
        epoch, offset = divmod(self.position, len(self._tasks))
        if self._shuffle and epoch != self._epoch:
            self._epoch = epoch
            # RandomState's stream is frozen across NumPy versions, so an upgrade cannot reorder a run.
            words = [*divmod(self._seed, 2**32), epoch]
            self._order = np.random.RandomState(words).permutation(len(self._tasks))
        self.position += 1
        return self._tasks[self._order[offset]]
