"""Scoring completions with weighted reward functions."""

import asyncio
import contextlib
import copy
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import tenacity

from tpu_grpo.errors import InputError, RunError, may_pass
from tpu_grpo.records import Task
from tpu_grpo.rewards.functions import SAMPLE_INPUTS, RewardFunction
from tpu_grpo.system import terminal
from tpu_grpo.system.time_limit import Runner, TimeLimitReached
from tpu_grpo.system.user_code import describe_exception

type _Samples = Sequence[tuple[Task, str]]

# Waits of 1, 2, 4 ... 64 seconds, which outlast a rate limit that is counted by the minute.
_ATTEMPTS = 8
_BACK_OFF = tenacity.wait_exponential()


@dataclass(frozen=True, slots=True)
class Score:
    """The weighted sum, None if no function scored the sample, and each function's unweighted value."""

    total: float | None
    parts: dict[str, float | None]


class _CallFailed(Exception):
    """A call went wrong as a whole, so the task to blame is not known yet."""


class RewardCaller:
    """Calls each reward function once a batch, giving each call `timeout` seconds. It retries a passing fault."""

    def __init__(self, rewards: Sequence[RewardFunction], timeout: float | None) -> None:
        names = [reward.name for reward in rewards]
        if len(set(names)) < len(names):
            raise InputError(f"Two rewards are called {max(names, key=names.count)!r}. Give one a `name`.")
        if timeout is not None and not timeout > 0:
            raise InputError(f"run.reward_timeout is {timeout}. Set it to a positive number of seconds.")
        self._rewards = tuple(rewards)
        self._timeout = None if timeout == math.inf else timeout
        self._runner = Runner()
        self._retries = 0
        # Keyword to column. Kept between batches, since a rare column is absent from many of them.
        self._columns: dict[str, str] = {}

    def check_columns(self, tasks: Sequence[Task], added: Sequence[str] = ()) -> None:
        """Check that every required parameter of every function is a column of these tasks, or an `added` one."""
        columns = _columns_of(tasks) | {name: name for name in added}
        for reward in self._rewards:
            reward.bind(columns)
        self._columns |= columns

    def gaps(self, tasks: Sequence[Task]) -> dict[str, list[str]]:
        """For each column that a function names, the ids of the tasks in which it is missing or blank."""
        columns = _columns_of(tasks)
        named = {columns.get(source) for reward in self._rewards for source in reward.named(self._columns).values()}
        found = {
            name: [task.id for task in tasks if _is_blank(task.columns.get(name))]
            for name in sorted(filter(None, named))
        }
        return {name: ids for name, ids in found.items() if ids}

    def score(self, tasks: Sequence[Task], completions: Sequence[str]) -> list[Score]:
        """Score each completion against the task at the same index."""
        samples = list(zip(tasks, completions, strict=True))
        if not samples:
            return []
        self._columns |= _columns_of(tasks)
        values = [self._score_with(reward, samples) for reward in self._rewards]
        return [self._combine([column[i] for column in values]) for i in range(len(samples))]

    def take_retries(self) -> int:
        """How many calls were repeated after a passing fault, since this was last asked."""
        retries, self._retries = self._retries, 0
        return retries

    def close(self) -> None:
        """Ends the event loop of the async functions."""
        self._runner.close()

    def _combine(self, values: Sequence[float | None]) -> Score:
        pairs = list(zip(self._rewards, values, strict=True))
        terms = [reward.weight * value for reward, value in pairs if value is not None]
        return Score(sum(terms) if terms else None, {reward.name: value for reward, value in pairs})

    def _score_with(self, reward: RewardFunction, samples: _Samples) -> list[float | None]:
        try:
            values = self._call_patiently(reward, samples)
        except TimeLimitReached:
            raise RunError(self._too_slow(reward, self._find_hang(reward, samples))) from None
        except _CallFailed as failure:
            if _is_passing(failure):
                raise RunError(
                    f"Reward {reward.name!r} failed {_ATTEMPTS} times in a row: it {failure}. "
                    "Run the same command again when the service that it calls is back."
                ) from failure.__cause__
            culprit, cause = self._find_failure(reward, samples, failure)
            raise InputError(
                f"Reward {reward.name!r} failed on {_name_tasks(culprit)}: it {cause}. "
                "It must return a list with one number, or None, for each completion."
            ) from cause.__cause__
        return [_as_float(value, reward, task) for value, (task, _) in zip(values, samples, strict=True)]

    def _call_patiently(self, reward: RewardFunction, samples: _Samples) -> list[Any]:
        def announce(state: tenacity.RetryCallState) -> None:
            self._retries += 1
            failure = state.outcome.exception() if state.outcome else None
            text = f"Reward {reward.name!r} {failure}. Trying again in {state.upcoming_sleep:g} s."
            terminal.warn(text, this_host_only=True)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            wait=_BACK_OFF,
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            before_sleep=announce,
            reraise=True,
        )
        return retrying(self._call, reward, samples, self._timeout)

    def _call(self, reward: RewardFunction, samples: _Samples, seconds: float | None) -> list[Any]:
        keywords = {key: self._values(source, samples) for key, source in reward.bind(self._columns).items()}
        keywords |= reward.args

        def run() -> Any:
            try:
                result = self._runner.resolve(reward.function(**keywords))
                return list(result) if isinstance(result, Iterator) else result
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # The user's code.
                raise _CallFailed(f"raised {describe_exception(error, reward.function)}") from error

        result = self._runner.call(run, seconds, self._too_slow(reward, samples))
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise _CallFailed(f"returned {result!r:.60}, not a list")
        if len(values) != len(samples):
            raise _CallFailed(f"returned {len(values)} value(s) for {len(samples)} completion(s)")
        return list(values)

    def _values(self, source: str, samples: _Samples) -> list[Any]:
        if source == "prompts":
            return [task.question for task, _ in samples]
        if source == "completions":
            return [completion for _, completion in samples]
        # A copy for each sample, so that a function may consume a list of test cases, say.
        return [copy.deepcopy(task.columns.get(self._columns[source])) for task, _ in samples]

    def _find_failure(
        self, reward: RewardFunction, samples: _Samples, failure: _CallFailed
    ) -> tuple[_Samples, _CallFailed]:
        for group, seconds in self._task_by_task(samples):
            try:
                self._call(reward, group, seconds)
            except _CallFailed as alone:
                # A function that needs the whole batch fails here in some other way, which is no evidence.
                if type(alone.__cause__) is type(failure.__cause__):
                    return group, alone
            except TimeLimitReached:
                break
        return samples, failure

    def _find_hang(self, reward: RewardFunction, samples: _Samples) -> _Samples:
        for group, seconds in self._task_by_task(samples):
            try:
                self._call(reward, group, seconds)
            except TimeLimitReached:
                # If the other tasks used most of the time, the function is slow and this task is innocent.
                return group if seconds and self._timeout and seconds > self._timeout / 2 else samples
            except _CallFailed:
                continue
        return samples

    def _task_by_task(self, samples: _Samples) -> Iterator[tuple[_Samples, float | None]]:
        """Each task's samples, with what is left of the one time limit that all these calls share."""
        groups: dict[str, list[tuple[Task, str]]] = {}
        for sample in samples:
            groups.setdefault(sample[0].id, []).append(sample)
        start = time.monotonic()
        for group in groups.values() if len(groups) > 1 else ():
            left = None if self._timeout is None else self._timeout - (time.monotonic() - start)
            if left is not None and left <= 0:
                return
            yield group, left

    def _too_slow(self, reward: RewardFunction, samples: _Samples) -> str:
        return (
            f"Reward {reward.name!r} did not finish within {self._timeout or 0:g} s on "
            f"{_name_tasks(samples)}. Fix it if it hangs, or raise run.reward_timeout if it is slow."
        )


def _is_passing(failure: BaseException) -> bool:
    return isinstance(failure, _CallFailed) and failure.__cause__ is not None and may_pass(failure.__cause__)


def _columns_of(tasks: Sequence[Task]) -> dict[str, str]:
    names = dict.fromkeys(name for task in tasks for name in task.columns)
    return {f"{name}_column" if name in SAMPLE_INPUTS else name: name for name in names}


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()


def _name_tasks(samples: _Samples) -> str:
    ids = list(dict.fromkeys(repr(task.id) for task, _ in samples))
    if len(ids) == 1:
        return f"task {ids[0]}"
    return f"the batch of tasks {', '.join(ids[:8])}" + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")


def _as_float(value: Any, reward: RewardFunction, task: Task) -> float | None:
    number = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(number, list) and len(number) == 1:  # A reward model's [batch, 1] output.
        number = number[0]
    if number is None:
        return None
    with contextlib.suppress(TypeError, OverflowError):  # a SymPy symbol, or 10**400
        if isinstance(number, SupportsFloat) and abs(float(number)) != math.inf:
            return None if math.isnan(number) else float(number)
    raise InputError(
        f"Reward {reward.name!r} returned {value!r:.60} for task {task.id!r}. "
        "It must return a finite number, or None to leave the sample unscored."
    )
