"""A bounded history of past rollouts, and the hook that builds a task from it when the task is drawn."""

import collections
import copy
import dataclasses
import inspect
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_grpo.errors import InputError, classified
from tpu_grpo.records import Group, Task
from tpu_grpo.system.user_code import describe_exception
from tpu_grpo.tasks.columns import ANSWER, id_text

TRUE_REWARD = "true_reward"
"""The column that makes a task a verification."""
PASS_REWARD = "verification_pass_reward"
"""A verification's column with the least reward that counts as right, for the rollout and for the verdict."""

_VERIFY = (
    "Question: {prompt}\n\nProposed answer: {completion}\n\nReply 1 if the proposed answer is correct, or 0 if not."
)


@dataclass(frozen=True, slots=True)
class PastRollout:
    """A scored episode of an earlier step, as text."""

    task_id: str
    prompt: str
    completion: str
    reward: float


class History:
    """The last `size` scored rollouts of training, verifications excepted."""

    def __init__(self, size: int, saved: Iterable[Sequence[Any]] = ()) -> None:
        self._rollouts = collections.deque((PastRollout(*fields) for fields in saved), maxlen=size)

    def __len__(self) -> int:
        return len(self._rollouts)

    def sample(
        self,
        rng: random.Random,
        exclude: Iterable[str | int] | str | int | None = (),
        where: Callable[[PastRollout], bool] | None = None,
    ) -> PastRollout | None:
        """A rollout that passes `where`, of a task whose id is not excluded, or None. It stays in the history."""
        ids = [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else exclude
        excluded = {id_text(each) for each in ids if each is not None}
        allowed = [rollout for rollout in self._rollouts if rollout.task_id not in excluded]
        if where:
            allowed = list(filter(where, allowed))
        return allowed[int(rng.random() * len(allowed))] if allowed else None  # the one frozen stream of `random`

    def record(self, groups: Iterable[Group]) -> None:
        """Adds the groups' scored episodes. The oldest make room."""
        self._rollouts.extend(
            PastRollout(group.task.id, group.task.question, episode.completion, episode.reward)
            for group in groups
            if group.task.columns.get(TRUE_REWARD) is None
            for episode in group.episodes
            if episode.reward is not None
        )

    def saved(self) -> list[tuple[str, str, str, float]]:
        """The rollouts as plain values for a checkpoint, which the constructor takes back."""
        return [(r.task_id, r.prompt, r.completion, r.reward) for r in self._rollouts]


def self_verification(
    task: Task,
    history: History,
    rng: random.Random,
    template: str = _VERIFY,
    right: str = "1",
    wrong: str = "0",
    pass_reward: float = 1.0,
    balanced: bool = False,
) -> Task:
    """Turns a task whose `self_verify` column is true into judging a past rollout, if there is one.

    If `balanced`, a coin decides between a right and a wrong one, as soon as the history has both kinds.
    """
    if not isinstance(balanced, bool):
        raise ValueError(f"balanced must be true or false, not {balanced!r}")
    if "{completion}" not in template:
        raise ValueError("the template must hold {completion}")
    if id_text(task.columns.get("self_verify")).lower() not in ("true", "yes", "1", "1.0"):
        return task
    exclude = task.columns.get("exclude")
    if isinstance(exclude, str):  # a list in a CSV cell
        exclude = [part.strip(" '\"") for part in exclude.strip("[](){} ").split(",")]
    past = None
    if balanced:
        wants_right = rng.random() < 0.5
        past = history.sample(rng, exclude, lambda each: (each.reward >= pass_reward) == wants_right)
    if past is None:
        past = history.sample(rng, exclude)
    if past is None:
        return task
    # Not str.format, since a template may have braces of its own, as in \boxed{}.
    text = re.sub(r"\{(prompt|completion)\}", lambda match: getattr(past, match[1]), template)
    question = {"role": "user", "content": text}
    verdict = str(right if past.reward >= pass_reward else wrong)
    columns = {TRUE_REWARD: past.reward, PASS_REWARD: pass_reward, ANSWER: verdict}
    return Task(task.id, [*(m for m in task.messages if m["role"] == "system"), question], task.columns | columns)


class TaskHook:
    """Calls `function(task, history, rng, **args)` on a copy of each drawn task."""

    def __init__(self, function: Callable[..., object], args: Mapping[str, object]) -> None:
        self._function, self._args = function, args
        try:
            inspect.signature(function).bind(None, None, None, **args)
        except TypeError as error:
            raise InputError(
                f"data.task_hook must take (task, history, rng) and data.task_hook_args: {error}."
            ) from error

    def __call__(self, task: Task, history: History, seed: tuple[int, ...]) -> Task:
        """The task that the function builds, with a random stream fixed by `seed`."""
        try:
            built = self._function(copy.deepcopy(task), history, random.Random(repr(seed)), **self._args)
        except Exception as error:  # The user's code.
            cause = describe_exception(error, self._function)
            raise classified(error, f"data.task_hook failed on task {task.id!r}: it raised {cause}.") from error
        if not isinstance(built, Task) or not _are_messages(built.messages):
            raise InputError(
                f"data.task_hook returned {built!r:.80} for task {task.id!r}. "
                "It must return a Task whose messages each have a role and text content."
            )
        return dataclasses.replace(built, id=str(built.id))


def _are_messages(messages: object) -> bool:
    if not isinstance(messages, list) or not messages:
        return False
    return all(isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str) for each in messages)
