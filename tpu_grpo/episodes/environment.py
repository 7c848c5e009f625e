"""Episodes in an environment with Tunix's `BaseEnv` interface."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import SupportsFloat

from tpu_grpo.episodes.observations import is_message, measures, to_messages, with_opening
from tpu_grpo.episodes.session import EpisodeFailed, Outcome, Session
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields, UserFunction
from tpu_grpo.records import Task
from tpu_grpo.system.time_limit import EventLoop
from tpu_grpo.tasks.thinking import after_thinking


class EnvironmentPlayer:
    """Builds a new environment for each episode, and passes its observations and the model's replies back and forth.

    With `marks_thinking`, a reply that never ends the thinking that the template opened is passed on after a `<think>`.
    """

    def __init__(
        self,
        environment: UserFunction,
        args: Mapping[str, object],
        parser: Callable[[str], object] | None,
        max_turns: int | None,
        marks_thinking: bool = False,
    ) -> None:
        self._environment, self._args, self._parser, self._max_turns = environment, args, parser, max_turns
        self._task_keyword, self._marks_thinking = _task_keyword(environment, args), marks_thinking

    def play(self, session: Session) -> Outcome:
        """Plays until the environment is done, or the turns or the tokens run out."""
        loop = EventLoop(in_background=True)
        session.on_end(loop.close)
        record = task_record(session.task)
        columns = set(record)
        env = self._environment(**{self._task_keyword: record}, **self._args)
        if hasattr(env, "close"):
            session.on_end(lambda: loop.resolve(env.close()))
        observation, info = _reset(loop.resolve(env.reset()))
        measured = measures(info)
        tools = loop.resolve(env.tool_schemas()) if hasattr(env, "tool_schemas") else ()
        tools = tools or session.prompts.tools(session.task)
        opening = with_opening(session.prompts.messages(session.task), to_messages(observation, columns))
        reply = session.answer(opening, tools=tools)
        if not reply.tokens:
            raise EpisodeFailed("its first observation is longer than rollout.max_prompt_tokens allows")
        total, unparsable = 0.0, 0
        for turn in itertools.count(1):
            text = self._marked(reply.text, session)
            try:
                action = self._parser(text) if self._parser else text
            except ValueError as error:
                observation, done, unparsable = str(error), False, unparsable + 1
            else:
                observation, reward, done, info = _step(loop.resolve(env.step(action)))
                measured |= measures(info)
                total += _number(reward)
            if done or turn == self._max_turns:
                break
            reply = session.follow(*to_messages(observation, columns), tools=tools)
            if not reply.tokens:
                break
        if getattr(env, "final_reward_fn", None):
            verdict = loop.resolve(env.final_reward_fn())
            if verdict is None:
                raise EpisodeFailed("its final_reward_fn returned None")
            total += _number(verdict)
        return Outcome(total, counts={"actions/unparsable": unparsable} if self._parser else {}, measures=measured)

    def close(self) -> None:
        """Each environment is closed with its episode."""

    def _marked(self, text: str, session: Session) -> str:
        opened = self._marks_thinking and session.starts_in_thinking
        return f"<think>{text}" if opened and not after_thinking(text, starts_in_thinking=True) else text


def task_record(task: Task) -> Fields:
    """The task as the user's code gets it: a copy of its columns, with its id, messages and question."""
    added = {"id": task.id, "messages": task.messages, "prompt": task.question, "question": task.question}
    return copy.deepcopy(task.columns | added)


def _task_keyword(environment: UserFunction, args: Mapping[str, object]) -> str:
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


def _reset(result: object) -> tuple[object, object]:
    """`reset` returns (observation, info), or the observation alone."""
    match result:
        case (observation, dict() | None as info) if not (is_message(observation) and is_message(info)):
            return observation, info
    return result, None


def _step(result: object) -> tuple[object, object, bool, object]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise EpisodeFailed(f"its step returned {result!r:.80}, not (observation, reward, done, info)")
    # Gymnasium splits `done` into `terminated` and `truncated`.
    return result[0], result[1], any(result[2:-1]), result[-1]


def _number(reward: object) -> float:
    if reward is None:
        return 0.0
    if not isinstance(reward, SupportsFloat) or not math.isfinite(reward):
        raise EpisodeFailed(f"it gave the reward {reward!r:.60}, which is not a finite number")
    return float(reward)
