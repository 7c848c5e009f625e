"""Episodes in an environment with Tunix's `BaseEnv` interface."""

import asyncio
import copy
import inspect
import itertools
import json
import math
import re
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, SupportsFloat

from tpu_grpo.episodes.session import EpisodeFailed, Outcome, Session
from tpu_grpo.errors import InputError
from tpu_grpo.records import Message, Task

_TEXT_KEYS = ("prompts", "question")  # where Tunix's agents look for an observation's text


class EnvironmentPlayer:
    """Builds a new environment for each episode, and passes its observations and the model's replies back and forth."""

    def __init__(
        self,
        environment: Callable[..., Any],
        args: Mapping[str, Any],
        parser: Callable[[str], Any] | None,
        max_turns: int | None,
    ) -> None:
        self._environment, self._args, self._parser, self._max_turns = environment, args, parser, max_turns
        self._task_keyword = _task_keyword(environment, args)

    def play(self, session: Session) -> Outcome:
        """Plays until the environment is done, or the turns or the tokens run out."""
        waiter = _Waiter()
        session.on_end(waiter.close)
        record = task_record(session.task)
        columns = set(record)
        env = self._environment(**{self._task_keyword: record}, **self._args)
        if hasattr(env, "close"):
            session.on_end(lambda: waiter.result(env.close()))
        opening = _text(_first_observation(waiter.result(env.reset())), columns)
        reply = session.answer(_with_opening(session.prompts.messages(session.task), opening))
        if not reply.tokens:
            raise EpisodeFailed("its first observation is longer than rollout.max_prompt_tokens allows")
        total, unparsable = 0.0, 0
        for turn in itertools.count(1):
            try:
                action = self._parser(reply.text) if self._parser else reply.text
            except ValueError as error:
                observation, done, unparsable = str(error), False, unparsable + 1
            else:
                observation, reward, done = _step(waiter.result(env.step(action)))
                total += _number(reward)
            if done or turn == self._max_turns:
                break
            reply = session.follow({"role": "user", "content": _text(observation, columns)})
            if not reply.tokens:
                break
        if getattr(env, "final_reward_fn", None):
            verdict = waiter.result(env.final_reward_fn())
            if verdict is None:
                raise EpisodeFailed("its final_reward_fn returned None")
            total += _number(verdict)
        return Outcome(total, counts={"actions/unparsable": unparsable} if self._parser else {})

    def close(self) -> None:
        """Each environment is closed with its episode."""


class _Waiter:
    """One event loop for all of an episode's coroutines, since a connection belongs to the loop that opened it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def result(self, value: Any) -> Any:
        if not inspect.iscoroutine(value):
            return value
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            # On a thread of its own, so that `close` can run while a `step` hangs.
            threading.Thread(target=self._serve, args=(self._loop,), daemon=True).start()
        return asyncio.run_coroutine_threadsafe(value, self._loop).result()

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    @staticmethod
    def _serve(loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
            loop.run_forever()


def task_record(task: Task) -> dict[str, Any]:
    """The task as the user's code gets it: a copy of its columns, with its id, messages and question."""
    added = {"id": task.id, "messages": task.messages, "prompt": task.question, "question": task.question}
    return copy.deepcopy(task.columns | added)


def _task_keyword(environment: Callable[..., Any], args: Mapping[str, Any]) -> str:
    """`task`, unless the first parameter must be given and has another name, as in Tunix's TaskEnvironment."""
    signature = inspect.signature(environment)
    first = next(iter(signature.parameters.values()), None)
    keyword = "task"
    if first and "task" not in signature.parameters and first.name not in args and first.default is first.empty:
        keyword = first.name if first.kind is first.POSITIONAL_OR_KEYWORD else keyword
    try:
        signature.bind(**{keyword: None}, **args)
    except TypeError as error:
        raise InputError(f"episode.environment cannot be built with task= and episode.args: {error}.") from error
    return keyword


def _first_observation(result: Any) -> Any:
    """`reset` returns (observation, info), or the observation alone."""
    match result:
        case (observation, dict() | None):
            return observation
    return result


def _step(result: Any) -> tuple[Any, Any, bool]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise EpisodeFailed(f"its step returned {result!r:.80}, not (observation, reward, done, info)")
    # Gymnasium splits `done` into `terminated` and `truncated`.
    return result[0], result[1], any(result[2:-1])


def _number(reward: Any) -> float:
    if reward is None:
        return 0.0
    if not isinstance(reward, SupportsFloat) or not math.isfinite(reward):
        raise EpisodeFailed(f"it gave the reward {reward!r:.60}, which is not a finite number")
    return float(reward)


def _text(observation: Any, columns: Collection[str] = ()) -> str:
    """Beside a dict's text, the task's own `columns` stay hidden: Tunix's environments show the answer there."""
    if isinstance(observation, Mapping):
        key = next((key for key in _TEXT_KEYS if key in observation), None)
        if key:
            rest = {name: value for name, value in observation.items() if name != key and name not in columns}
            return "\n\n".join(filter(None, [_text(observation[key]), _text(rest)]))
        observation = observation or None
    if observation is None or isinstance(observation, str):
        return observation or ""
    return json.dumps(observation, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", 3) < 3:
        return value.tolist()
    raise EpisodeFailed(f"its observation holds a {type(value).__name__}; images and objects are not supported")


def _with_opening(messages: list[Message], opening: str) -> list[Message]:
    """Neither repeats nor loses the task's question, whether or not the observation has it."""
    last = messages[-1]
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": opening}] if opening else messages
    if opening and not re.search(rf"(?<!\w){re.escape(last['content'])}(?!\w)", opening):
        opening = f"{last['content']}\n\n{opening}"
    return [*messages[:-1], last | {"content": opening or last["content"]}]
