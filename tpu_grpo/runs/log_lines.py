"""What a line of each log must hold for the run's readers to use it. Any other line was written by something else."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tpu_grpo.protocols import Fields


class LogLine(BaseModel):
    """A line of any log."""

    model_config = ConfigDict(strict=True, extra="allow")

    step: Annotated[int, Field(ge=0, lt=2**63)]


class MetricsLine(LogLine):
    """A line of metrics.jsonl."""

    __pydantic_extra__: dict[str, float | None]


class SampleLine(LogLine):
    """A line of samples.jsonl."""

    group: int
    task_id: str
    prompt: list[Fields]
    completion: str | None
    reward: float | None
    conversation: list[Fields] = []
    rewards: dict[str, float | None] = {}
    source: str = ""
    answer: str | None = None
    advantage: float | None = None
    reasons: dict[str, str] = {}


class GroupsLine(LogLine):
    """A line of groups.jsonl. Each list has a value for each group of the step."""

    source: list[str]
    task_id: list[str]
    tokens: list[int]
    worst: list[float | None]
    best: list[float | None]
    full_marks: list[float]

    @model_validator(mode="after")
    def _equal_lengths(self) -> Self:
        if (
            len(
                {len(each) for each in (self.source, self.task_id, self.tokens, self.worst, self.best, self.full_marks)}
            )
            > 1
        ):
            raise ValueError("its lists differ in length")
        return self


class _Verdicts(BaseModel):
    right: list[bool]
    wrong: list[bool]


class _TaskResult(BaseModel):
    model_config = ConfigDict(strict=True)

    id: str
    reward: Annotated[list[float | None], Field(min_length=1)]
    rewards: dict[str, float | None]
    verdicts: _Verdicts | None = None
    pass_reward: float = 1.0


class EvaluationLine(LogLine):
    """A line of eval.jsonl."""

    model_config = ConfigDict(extra="forbid")

    settings: str
    pass_reward: float
    tasks: Annotated[list[_TaskResult], Field(min_length=1)]
    confirms: str | None = None
    weights: dict[str, float] | None = None
    lowest: dict[str, float] | None = None
    set: Annotated[str, Field(pattern=r"^[\w-]*$")] = ""
    partial: bool = False
    overlap: int = 0

    @model_validator(mode="after")
    def _equal_samples(self) -> Self:
        if len({len(task.reward) for task in self.tasks}) > 1:
            raise ValueError("its tasks differ in their number of samples")
        return self


class ResultLine(LogLine):
    """The one line of a saved result's about.json."""

    time: str
    run: str | None
    changes: list[str]
    as_best: bool
