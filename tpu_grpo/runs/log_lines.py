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

    @model_validator(mode="after")
    def _equal_samples(self) -> Self:
        if len({len(task.reward) for task in self.tasks}) > 1:
            raise ValueError("its tasks differ in their number of samples")
        return self
