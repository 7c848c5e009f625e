"""What fills each keyword of a reward function: a value of its style, a column, or nothing."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields, UserFunction
from tpu_grpo.records import Message, StopReason, Task
from tpu_grpo.rewards import hints
from tpu_grpo.rewards.builtin import alternatives
from tpu_grpo.rewards.final_answers import WORD
from tpu_grpo.system import terminal
from tpu_grpo.tasks.columns import ANSWER, VERL_ANSWER, column_key, is_blank, unpacked, value_at
from tpu_grpo.tasks.history import TRUE_REWARD
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.tasks.rows import answer_of

_MATH_MARK = regex.compile(r"(?<!\\)\$|\\boxed|\\[(\[]")  # but not the dollar sign, \$
_ARITHMETIC = regex.compile(r"(?:[-+*/=%.\d\s\p{Sc}]|,\d{3})*+")
_BESIDE_AN_OPERATOR = regex.compile(r"(?<=[-+^_{}] ?)|\w+ ?[-+^_{}]")  # as the letters xy are in x^2 + xy


@dataclass(frozen=True, slots=True)
class RewardFunction:
    """A reward function, its weight in the total, the constant keyword arguments that it is given, and its style."""

    name: str
    function: UserFunction
    weight: float = 1.0
    args: Mapping[str, object] = field(default_factory=dict)
    style: str = "text"


def parameters_of(function: UserFunction) -> tuple[dict[str, inspect.Parameter], bool]:
    """The function's named parameters, and whether there is a `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise InputError(f"Cannot read the parameters of {function!r}. Wrap it in a function.") from error
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return named, any(each.kind is each.VAR_KEYWORD for each in parameters)


@dataclass(frozen=True, slots=True)
class Completion:
    """What the model wrote for a task."""

    task: Task
    text: str
    ids: Sequence[int] | NDArray[np.int32] = ()
    stop_reason: StopReason = "stop"
    conversation: Sequence[Message] = ()  # where an environment or an agent played the episode


@dataclass
class RunState:
    """What the styles need to know of the run."""

    prompts: PromptBuilder | None = None
    answer_column: str | None = None
    steps_done: int = 0
    steps: int = 0

    def answer(self, task: Task) -> Any:
        """The task's answer. Where the config names its column, no other column fills a blank."""
        return task.columns.get(ANSWER) if self.answer_column else answer_of(task)


@dataclass(frozen=True)
class RewardBatch:
    """One call's completions, and what the function logs about them: by name, one value for each."""

    completions: Sequence[Completion]
    run: RunState
    logged: dict[str, list[object]] = field(default_factory=dict)
    _metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        """TRL's way to log a number for the whole batch. Several under one name are averaged."""
        values = self._metrics.setdefault(name, [])
        values.append(float(value))
        self.logged[name] = [sum(values) / len(values)] * len(self.completions)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """TRL's way to log a value for each completion, in one call or several."""
        self.logged.setdefault(column, []).extend(values)


type Source = Callable[[RewardBatch], Any]


@dataclass(frozen=True)
class Style:
    """How one library calls its reward functions."""

    given: Mapping[str, Source]
    """These come before columns of the same names, and reach `**kwargs`."""
    on_request: Mapping[str, Source]
    """These go only to a function that names them, where the data has no such column."""
    one_by_one: bool = False
    """The function is called for each completion, and its `**kwargs` get no columns."""


def _each(value: Callable[[Completion, RunState], Any]) -> Source:
    """A copy for each completion, so that a function may consume a list of test cases, say."""
    return lambda batch: [copy.deepcopy(value(completion, batch.run)) for completion in batch.completions]


def column(name: str) -> Source:
    """The source that is a column of the tasks."""
    return _each(lambda each, run: run.answer(each.task) if name == ANSWER else each.task.columns.get(name))


def _ids(batch: RewardBatch) -> list[list[int]]:
    return [np.asarray(completion.ids).tolist() for completion in batch.completions]


def _plain_text(completion: Completion, run: RunState) -> str:
    """Both libraries decode without special tokens."""
    return run.prompts.without_special_tokens(completion.text) if run.prompts else completion.text


def _trl_prompt(completion: Completion, run: RunState) -> str | list[Message]:
    messages = run.prompts.messages(completion.task) if run.prompts else completion.task.messages
    if run.prompts and run.prompts.raw:
        return "\n\n".join(message["content"] for message in messages)
    return messages


def _trl_completion(completion: Completion, run: RunState) -> str | list[Message]:
    """Of an episode with several turns, all the messages from the model's first."""
    text = _plain_text(completion, run)
    if run.prompts and run.prompts.raw:
        return text
    conversation, earlier = completion.conversation, []
    if conversation and conversation[-1]["content"] == completion.text:  # and not what an agent made of it
        replies = [index for index, message in enumerate(conversation) if message["role"] == "assistant"]
        examples = sum(message["role"] == "assistant" for message in completion.task.messages)
        earlier = list(conversation[replies[min(examples, len(replies) - 1)] : -1])
    return [*earlier, {"role": "assistant", "content": text}]


def solution(task: Task, run: RunState) -> Any:
    """TRL's own column, or else the task's answer as one text, which is what TRL's graders take."""
    own = task.columns.get("solution")
    if not is_blank(own) and not _answer_comes_first(task, run):
        return own
    answer = run.answer(task)
    accepted = alternatives(answer)
    if len(accepted) != 1:
        return answer
    (value,) = accepted
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)  # not 1e-05


def _marked_solution(completion: Completion, run: RunState) -> Any:
    """TRL's graders look for marked LaTeX. Of a bare formula they take the first number, or nothing."""
    text = solution(completion.task, run)
    return f"${text}$" if isinstance(text, str) and _is_bare_formula(text) else text


def _is_bare_formula(text: str) -> bool:
    """Whether the text is a formula with no mark around it. Words and mere arithmetic are not."""
    if _MATH_MARK.search(text) or _ARITHMETIC.fullmatch(text):
        return False
    return all(_BESIDE_AN_OPERATOR.match(text, word.start()) for word in regex.finditer(WORD, text))


def ground_truth(task: Task, run: RunState) -> Any:
    """verl's own column, or else the task's answer."""
    if _answer_comes_first(task, run):
        return run.answer(task)
    found = [value_at(task.columns, path) for path in (VERL_ANSWER, "ground_truth", ANSWER)]
    blank = next((value for value in found if isinstance(value, str)), None)  # text stays text, even if it is empty
    return next((value for value in found if not is_blank(value)), blank)


def _answer_comes_first(task: Task, run: RunState) -> bool:
    """Whether the config or a verification has put another answer in the place of a library's own column."""
    return bool(run.answer_column) or task.columns.get(TRUE_REWARD) is not None


def _extra_info(completion: Completion, run: RunState) -> Any:
    info = unpacked(value_at(completion.task.columns, "extra_info"))
    return {} if info is None else info


_ON_REQUEST: dict[str, Source] = {
    "completion_ids": _ids,
    "stop_reasons": _each(lambda each, _: each.stop_reason),
    ANSWER: column(ANSWER),
}
STYLES = {
    "text": Style(
        {"prompts": _each(lambda each, _: each.task.question), "completions": _each(lambda each, _: each.text)},
        _ON_REQUEST,
    ),
    "trl": Style(
        {
            "prompts": _each(_trl_prompt),
            "completions": _each(_trl_completion),
            "completion_ids": _ids,
            "trainer_state": lambda batch: SimpleNamespace(global_step=batch.run.steps_done, max_steps=batch.run.steps),
            "log_extra": lambda batch: batch.log_extra,
            "log_metric": lambda batch: batch.log_metric,
        },
        _ON_REQUEST | {"solution": _each(lambda each, run: solution(each.task, run))},
    ),
    "verl": Style(
        {
            "data_source": _each(lambda each, _: value_at(each.task.columns, "data_source")),
            "solution_str": _each(_plain_text),
            "ground_truth": _each(lambda each, run: ground_truth(each.task, run)),
            "extra_info": _each(_extra_info),
        },
        _ON_REQUEST,
        one_by_one=True,
    ),
}
TRL_GRADERS = replace(STYLES["trl"], on_request=_ON_REQUEST | {"solution": _each(_marked_solution)})
"""The trl style for the functions of `trl.rewards` itself."""
FROM_THE_ANSWER = (ANSWER, "solution")
"""The keywords on request that only tasks with answers can fill."""


class Keywords:
    """Remembers the columns of all the tasks that it has seen, since a rare column is absent from many batches."""

    def __init__(self, rewards: Sequence[RewardFunction]) -> None:
        self._rewards = rewards
        self._columns: dict[str, str] = {}  # by keyword
        self._has_answers = False

    def notice(self, tasks: Sequence[Task]) -> None:
        """Makes these tasks' columns available."""
        self._columns |= _columns_of(tasks)
        self._has_answers = self._has_answers or _have_answers(tasks)

    def check(self, tasks: Sequence[Task], added: Sequence[str] = ()) -> None:
        """Checks that these tasks' own columns and the `added` ones fill every required parameter, and notices them."""
        columns, answered = _columns_of(tasks) | {name: name for name in added}, _have_answers(tasks)
        for reward in self._rewards:
            _named(reward, columns, answered)
            if not self._columns:  # once, and not again for the held-out tasks
                _warn_of_defaults(reward, columns)
        self._columns |= columns
        self._has_answers |= answered

    def values(self, reward: RewardFunction, batch: RewardBatch) -> Fields:
        """The keyword arguments of this function for this batch, apart from its `args`."""
        style, bound = _style_of(reward), _named(reward, self._columns, self._has_answers)
        _, takes_all = parameters_of(reward.function)
        if takes_all:
            offered = [*style.given] if style.one_by_one else [*style.given, *self._columns]
            used = {*bound.values(), *_constants(reward)}
            bound |= {name: name for name in offered if name not in used}
        return {keyword: self._source(style, name)(batch) for keyword, name in bound.items()}

    def gaps(self, tasks: Sequence[Task], run: RunState) -> dict[str, list[str]]:
        """For each column that a function names, the ids of the tasks in which it is missing or blank."""
        columns = _columns_of(tasks)
        found: dict[str, list[str]] = {}
        for reward in self._rewards:
            for source in _named(reward, self._columns, self._has_answers).values():
                if (reward.style, source) == ("verl", "ground_truth"):
                    found[source] = [task.id for task in tasks if is_blank(ground_truth(task, run))]
                elif (reward.style, source) == ("trl", "solution"):
                    name = source if source in columns else ANSWER
                    found[name] = [task.id for task in tasks if is_blank(solution(task, run))]
                elif source == ANSWER:
                    found[ANSWER] = [task.id for task in tasks if is_blank(run.answer(task))]
                elif source in columns and source not in _style_of(reward).given:
                    found[columns[source]] = [task.id for task in tasks if is_blank(task.columns.get(columns[source]))]
        return {name: ids for name, ids in sorted(found.items()) if ids}

    def _source(self, style: Style, name: str) -> Source:
        if name in style.given:
            return style.given[name]
        is_an_answer = name in FROM_THE_ANSWER and name in style.on_request  # each task may keep it elsewhere
        if name in self._columns and not is_an_answer:
            return column(self._columns[name])
        return style.on_request[name]


def _named(reward: RewardFunction, columns: Collection[str], has_answers: bool) -> dict[str, str]:
    """Maps each named parameter that is filled to what fills it: a column, or a keyword of the style."""
    style, (parameters, _), constants = _style_of(reward), parameters_of(reward.function), _constants(reward)
    available = [*style.given, *columns]
    on_request = [name for name in style.on_request if has_answers or name not in FROM_THE_ANSWER]
    by_key = {column_key(name): name for name in reversed(available)}
    bound = {}
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty
        # verl passes no columns, so an option such as `score=1.0` must not be filled from one.
        is_an_option = style.one_by_one and not is_required and name not in style.given
        if name in constants or is_an_option:
            continue
        source = name if name in available else by_key.get(column_key(name))
        # In the text style only a column replaces a default.
        if not source and name in on_request and (is_required or reward.style != "text"):
            source = name
        if source:
            bound[name] = source
        elif is_required:
            raise InputError(
                f"Reward {reward.name!r} needs {name!r}, but the data has no such column. It can be given: "
                f"{', '.join(dict.fromkeys([*available, *on_request]))}. Rename the parameter or the column, or "
                f"set it in `args`.{hints.for_parameters(reward.style, parameters, name, STYLES['trl'].given)}"
            )
    return bound


def _warn_of_defaults(reward: RewardFunction, columns: Collection[str]) -> None:
    """Warns where a default keeps the function from getting what it seems to ask for."""
    bound, (parameters, _) = _named(reward, columns, has_answers=True), parameters_of(reward.function)
    for name in ("completion_ids", "stop_reasons"):
        if name in parameters and name not in bound and name not in reward.args:
            terminal.warn(f"Reward {reward.name!r} keeps its default for {name!r}. Remove that to get the samples'.")


def _style_of(reward: RewardFunction) -> Style:
    function = reward.function.func if isinstance(reward.function, functools.partial) else reward.function
    is_trls_own = str(getattr(function, "__module__", "")).startswith("trl.rewards.")
    return TRL_GRADERS if reward.style == "trl" and is_trls_own else STYLES[reward.style]


def _constants(reward: RewardFunction) -> set[str]:
    """The keywords that nothing else may fill. In the text style a column replaces a partial's."""
    if isinstance(reward.function, functools.partial) and reward.style != "text":
        return {*reward.args, *reward.function.keywords}
    return set(reward.args)


def _have_answers(tasks: Sequence[Task]) -> bool:
    """Whether any of the tasks has an answer."""
    names = {name for task in tasks for name in task.columns}
    may_have = ANSWER in names or any(column_key(name).startswith("reward_model") for name in names)
    return may_have and any(answer_of(task) is not None for task in tasks)


def _columns_of(tasks: Sequence[Task]) -> dict[str, str]:
    names = dict.fromkeys(name for task in tasks for name in task.columns)
    return {f"{name}_column" if name in ("prompts", "completions") else name: name for name in names}
