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
