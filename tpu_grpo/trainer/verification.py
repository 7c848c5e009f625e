"""Evaluates self-verification: the model judges its own rollouts of the held-out tasks."""

import dataclasses
from collections.abc import Callable, Sequence

from tpu_grpo.records import Group, Task
from tpu_grpo.system import terminal
from tpu_grpo.tasks.history import PASS_REWARD, TRUE_REWARD, History, TaskHook
from tpu_grpo.tasks.stream import ReadyTask, TaskPreparer

type Verdicts = dict[str, list[bool]]
"""Whether each verdict on a task's rollouts was correct, under `right` or `wrong` for the kind of rollout."""


def judge(
    groups: Sequence[Group], preparer: TaskPreparer, answer: Callable[[list[ReadyTask]], list[Group]]
) -> list[Verdicts]:
    """Asks for a verdict on each scored rollout of these groups. `answer` samples and scores one reply to each task.

    A rollout that gets no scored verdict counts as misjudged, so that leaving it out cannot flatter the model.
    """
    assert preparer.hook is not None
    asked = [(index, task) for index, group in enumerate(groups) for task in _verifications(group, preparer.hook)]
    prepared = [preparer.prepare(task) for _, task in asked]
    fitting = [ready for ready in prepared if ready]
    if len(fitting) < len(asked):
        terminal.warn(
            f"{len(asked) - len(fitting)} of {len(asked)} held-out rollouts do not fit rollout.max_prompt_tokens "
            "as verifications, and count as misjudged."
        )
    answered = iter(answer(fitting) if fitting else [])
    results: list[Verdicts] = [{"right": [], "wrong": []} for _ in groups]
    for (index, task), ready in zip(asked, prepared, strict=True):
        least = task.columns[PASS_REWARD]
        reward = next(answered).episodes[0].reward if ready else None
        kind = "right" if task.columns[TRUE_REWARD] >= least else "wrong"
        results[index][kind].append(bool(reward is not None and reward >= least))
    return results


def _verifications(group: Group, hook: TaskHook) -> list[Task]:
    """What the hook makes of the group's task for each of its rollouts, whatever its row says of verifying."""
    marked = dataclasses.replace(group.task, columns=group.task.columns | {"self_verify": True, "exclude": None})
    rollouts = History(len(group.episodes))
    rollouts.record([group])
    return [hook(marked, History(1, [rollout]), ()) for rollout in rollouts.saved()]
