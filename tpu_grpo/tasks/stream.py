"""The order in which training meets its tasks."""

from collections.abc import Sequence

import numpy as np

from tpu_grpo.errors import InputError
from tpu_grpo.records import Group, Task
from tpu_grpo.system import hosts
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.preparing import ReadyTask, TaskPreparer


class TaskStream:
    """Epoch after epoch, each in an order fixed by the seed, so that `position` and `history` say what comes next."""

    def __init__(
        self, tasks: Sequence[Task], preparer: TaskPreparer, seed: int, shuffle: bool, history: History, position: int
    ) -> None:
        self._tasks, self._preparer, self._seed, self._shuffle = tasks, preparer, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(tasks))
        self.history, self.position = history, position

    def draw(self, count: int, hook_seed: tuple[int, ...]) -> tuple[list[ReadyTask], int]:
        """The next `count` tasks whose prompts fit, as the hook makes them, and how many were passed over."""
        tasks: list[ReadyTask] = []
        start = last_fit = self.position
        while len(tasks) < count:
            ready = self._preparer.prepare(self._next())
            if ready is not None:
                tasks.append(ready)
                last_fit = self.position
            elif self.position - last_fit >= 2 * len(self._tasks):
                raise InputError("Every prompt is longer than rollout.max_prompt_tokens. Raise that limit.")
        too_long = self.position - start - count
        if self._preparer.hook is None:
            return tasks, too_long
        # The user's code need not be deterministic, so one host runs it for all.
        return hosts.on_leader(lambda: self._preparer.hooked(tasks, self.history, hook_seed)), too_long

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
