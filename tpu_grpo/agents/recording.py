"""The proxy's file: JSON Lines, one line for each call and one for each finished episode."""

import fcntl
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from etils import epath
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tpu_grpo.agents.capture import Capture, CaptureError
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields
from tpu_grpo.records import Episode, Trajectory
from tpu_grpo.tasks.reading import json_rows, read_lines

logger = logging.getLogger(__name__)

FORMAT = 1
"""The version of the file's layout, with which every line starts."""
_LINE_START = b'{"format":%d,"episode":' % FORMAT
_TAIL = 8

Ids = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
"""At least one token id, each of which fits an int32."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _RecordedChoice(_Strict):
    prompt_token_ids: Ids
    token_ids: Ids
    logprobs: list[float]
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if len(self.token_ids) != len(self.logprobs):
            raise ValueError(f"{len(self.token_ids)} token ids but {len(self.logprobs)} logprobs")
        return self


class _Call(_Strict):
    episode: str
    temperature: float
    reshaped_by: list[str]
    choices: Annotated[list[_RecordedChoice], Field(min_length=1)]


class _Finish(_Strict):
    episode: str
    reward: float | None


class Recorder:
    """Appends whole lines, or nothing."""

    def __init__(self, path: str) -> None:
        if "://" in path:
            raise InputError(f"A recording is appended to, so {path} must be a local file. Copy it there afterwards.")
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another file.") from error
        try:
            self._claim(path)
        except InputError:
            self._file.close()
            raise

    def call(self, episode: str, captures: Sequence[Capture], temperature: float, reshaped_by: list[str]) -> None:
        """Writes one call's line. Raises CaptureError, and writes nothing, unless every choice is a whole sample."""
        if any(capture.prompt_token_ids is None for capture in captures):
            raise CaptureError('The reply has no prompt_token_ids. Use a server that honours "return_token_ids".')
        choices = [{name: getattr(capture, name) for name in _RecordedChoice.model_fields} for capture in captures]
        line = {"episode": episode, "temperature": temperature, "reshaped_by": reshaped_by, "choices": choices}
        try:
            self._append(_Call.model_validate(line))
        except ValidationError as error:
            raise CaptureError(f"The call is not a complete sample ({_fault(error)}). See the server's log.") from None

    def finish(self, episode: str, reward: float | None) -> None:
        """Writes the line that gives an episode its reward. None leaves it unscored."""
        self._append(_Finish(episode=episode, reward=reward))

    def close(self) -> None:
        """Closes the file, which frees it for another proxy."""
        self._file.close()

    def _append(self, record: BaseModel) -> None:
        line = json.dumps({"format": FORMAT, **record.model_dump()}, separators=(",", ":")).encode() + b"\n"
        size = self._file.seek(0, os.SEEK_END)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(size)
            raise

    def _claim(self, path: str) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another proxy is writing to {path}. Stop it, or choose another file.") from None
        if not _LINE_START.startswith(os.pread(self._file.fileno(), len(_LINE_START), 0)):
            raise InputError(f"{path} exists and is not a recording of format {FORMAT}. Choose another file.")
        size, tail = self._file.seek(0, os.SEEK_END), b""
        while len(tail) < size and b"\n" not in tail:
            length = min(size, 2 * len(tail) + 4096)
            tail = os.pread(self._file.fileno(), length, size - length)
        tail = tail.rpartition(b"\n")[2]
        if tail:
            try:
                json.loads(tail)
                self._file.write(b"\n")
            except ValueError:
                logger.warning("%s ended in half a line, as after a crash. That line was removed.", path)
                self._file.truncate(size - len(tail))


def read_recording(path: str | os.PathLike[str]) -> dict[str, Episode]:
    """The episodes of a proxy's file by their ids, in the order of their first calls."""
    branches: dict[str, _Branches] = {}
    rewards: dict[str, float | None] = {}
    reshaped_by: set[str] = set()
    try:
        for source, number, row in json_rows(read_lines(epath.Path(path)), str(path)):
            record = _parse(row, f"{source} {number}")
            if isinstance(record, _Finish):
                rewards[record.episode] = record.reward
                continue
            reshaped_by.update(record.reshaped_by)
            for choice in record.choices:
                branches.setdefault(record.episode, _Branches()).add(choice)
    except OSError as error:
        raise InputError(f"Cannot read the recording {path}: {error.strerror or error}. Check the path.") from error
    if reshaped_by:
        logger.warning("%s has calls that set %a: they are no samples of the model itself.", path, sorted(reshaped_by))
    return {name: Episode(tuple(each.trajectories), reward=rewards.get(name)) for name, each in branches.items()}


def _parse(row: Fields, where: str) -> _Call | _Finish:
    version = row.get("format")
    if type(version) is not int:
        raise InputError(f"{where}: the line has no format number. Give a file that `tpu-grpo proxy` wrote.")
    if version != FORMAT:
        raise InputError(f"{where}: the line has format {version}, and this version reads {FORMAT}. Upgrade tpu-grpo.")
    kind = _Finish if "reward" in row and "choices" not in row else _Call
    try:
        return kind.model_validate(row)
    except ValidationError as error:
        raise InputError(f"{where}: {_fault(error)}. Restore the line, or remove it.") from None


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}, found {first['input']!r:.40}"


class _Branches:
    """A call continues the longest trajectory that its prompt starts with. Any other call starts a branch."""

    def __init__(self) -> None:
        self.trajectories: list[Trajectory] = []
        # By length and last ids, since an episode can have every call of a long recording.
        self._ends: dict[int, dict[bytes, list[int]]] = {}

    def add(self, choice: _RecordedChoice) -> None:
        stop_reason: Literal["stop", "length"] = "length" if choice.finish_reason == "length" else "stop"
        new = Trajectory.single_turn(choice.prompt_token_ids, choice.token_ids, choice.logprobs, stop_reason)
        index = self._take(new.tokens[: len(choice.prompt_token_ids)])
        if index is None:
            index = len(self.trajectories)
            self.trajectories.append(new)
        else:
            old = self.trajectories[index]
            new.sampled[: len(old.tokens)] = old.sampled
            new.logprobs[: len(old.tokens)] = old.logprobs
            self.trajectories[index] = new
        by_tail = self._ends.setdefault(len(new.tokens), {})
        by_tail.setdefault(new.tokens[-_TAIL:].tobytes(), []).append(index)

    def _take(self, prompt: np.ndarray) -> int | None:
        for length in sorted((length for length in self._ends if length <= len(prompt)), reverse=True):
            candidates = self._ends[length].get(prompt[:length][-_TAIL:].tobytes(), [])
            for index in reversed(candidates):
                if np.array_equal(self.trajectories[index].tokens, prompt[:length]):
                    candidates.remove(index)
                    return index
        return None
