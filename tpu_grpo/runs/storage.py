"""The one path layer of a run: local folders and object stores such as gs:// alike."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import fsspec
from etils import epath
from pydantic import ValidationError

from tpu_grpo.errors import InputError, RunError, classified
from tpu_grpo.protocols import Fields
from tpu_grpo.runs import lock
from tpu_grpo.runs.log_lines import LogLine
from tpu_grpo.system import redaction, terminal
from tpu_grpo.tasks import buckets

_UPLOAD_SECONDS = 30
_LAST_FILES = ("config.json", "adapter_config.json")  # a model's folder cannot be loaded without them


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """A URL as it is, and a local path made absolute. From now on, every request to a bucket has a time limit."""
    buckets.limit_requests()
    name = os.fspath(path)
    return epath.Path(name if "://" in name else Path(name).expanduser().absolute())


def is_local(path: epath.Path) -> bool:
    """Whether the path is on a file system, and not in an object store."""
    return "://" not in os.fspath(path)


def check_writable(folder: epath.Path) -> None:
    """Proves that a run could write, read back, list and delete here. It leaves nothing, and a live run undisturbed.

    Raises InputError if the place refuses or its bucket does not exist, and RunError for a fault that may pass.
    """
    if buckets.is_bucket(folder):
        buckets.check_readable(folder)
        with buckets.explained(folder):
            fsspec.filesystem("gs").call("GET", "b/{}", buckets.split(folder)[0])  # Orbax reads the bucket's settings
            _try_a_file(folder)
        return
    if not is_local(folder):
        raise InputError(f"{folder} is neither a local folder nor a gs:// path. Choose one of those.")
    path = Path(folder).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        # The missing folders are made inside one of our own, since another run may be making the real ones.
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".write-check-") as scratch:
            stand_in = epath.Path(scratch, os.path.normpath(f"/{path.relative_to(nearest)}").lstrip("/"))
            stand_in.mkdir(parents=True, exist_ok=True)
            _try_a_file(stand_in)
    except OSError as error:
        message = f"Cannot write in {folder}: {error.strerror or error}."
        raise (RunError(message) if _is_full(error) else classified(error, message)) from error


def _try_a_file(folder: epath.Path) -> None:
    file = folder / f".write-check-{uuid.uuid4().hex}"
    try:
        file.write_text(file.name)
        is_sound = file.read_text() == file.name and file in folder.iterdir()
    finally:
        file.unlink(missing_ok=True)
    if not is_sound:
        raise RunError(f"A file that was written in {folder} did not come back as it was.")


def _is_full(error: Exception) -> bool:
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Surrounds every write: refuses one into a folder that this run has lost, and explains one that fails."""
    with write_errors_explained(path):
        lock.raise_if_lost(path, ask=True)
        yield


@contextlib.contextmanager
def write_errors_explained(path: epath.Path) -> Iterator[None]:
    """Turns a failed write into one message."""
    try:
        with buckets.explained(path):
            yield
    except InputError:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports the system's errors as ValueError
        if _is_full(error):
            raise RunError(
                f"The disk is full, so {path} could not be written. Earlier checkpoints are unharmed: "
                "free some space, and run the same command again."
            ) from error
        raise RunError(f"Cannot write {path}: {str(error)[:1000]}") from error


@contextlib.contextmanager
def retried_later() -> Iterator[None]:
    """For a periodic upload, whose failure is no reason to end a run."""
    try:
        yield
    except lock.LeaseLost:
        raise
    except (InputError, RunError) as error:
        terminal.warn(f"{error} It will be tried again.")


def write_whole(path: epath.Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part. An object store's writes are so by nature."""
    with writing(path):
        target = path.with_name(f".{path.name}.partial") if is_local(path) else path
        target.write_bytes(text.encode(errors="backslashreplace"))
        if target != path:
            target.replace(path)


def write_lines(path: epath.Path, records: Sequence[Fields]) -> None:
    """Writes a whole JSONL file, without secrets, and the folders above it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, "".join(map(_line, redaction.hide(records))))


def publish(files: Path, target: epath.Path) -> None:
    """Moves a local folder to a new or empty local one, or uploads its files."""
    with writing(target):
        if is_local(target) and target.exists():  # it may be a link, a mount point or the current folder
            for file in sorted(files.iterdir(), key=lambda file: file.name in _LAST_FILES):
                shutil.move(file, target)
        elif is_local(target):
            files.replace(target)
        else:
            for file in files.rglob("*"):
                if file.is_file():
                    epath.Path(file).copy(target / file.relative_to(files), overwrite=True)


def read_lines(path: epath.Path, form: type[LogLine] = LogLine) -> Iterator[Fields]:
    """The records of a JSONL file, which must have this form, without a last line that a kill cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                form.model_validate(record)
            except ValidationError as error:
                first = error.errors()[0]
                reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first["loc"] else first["msg"]
                if not isinstance(record, dict):
                    reason = "it is no JSON object"
                raise RunError(
                    f"{path}, line {number}, is not of this log ({reason:.200}). Delete that line."
                ) from None
            except (ValueError, RecursionError) as error:
                if not line.endswith(b"\n"):
                    return
                raise RunError(f"{path}, line {number}, is damaged: {error}. Mend or delete that line.") from error
            yield record


class Log:
    """A JSONL file of records with a `step`. An object store cannot append, so there a local copy is uploaded."""

    def __init__(self, path: epath.Path, kept: bool = True, form: type[LogLine] = LogLine) -> None:
        """A log that is not `kept` is empty, and stays so."""
        self._path = self._local = path
        self._kept, self._form = kept, form
        self._uploaded, self._stale = time.monotonic(), False
        if kept and not is_local(path):
            self._spool = tempfile.TemporaryDirectory(prefix="tpu-grpo-log-")
            self._local = epath.Path(self._spool.name) / path.name
            with buckets.explained(path):
                if path.exists():
                    path.copy(self._local)

    def read(self) -> Iterator[Fields]:
        """The records, oldest first."""
        return read_lines(self._local, self._form) if self._kept else iter(())

    def append(self, records: Iterable[Fields]) -> None:
        """Adds records, without secrets. In an object store they arrive with the next upload, or at `flush`."""
        if not self._kept:
            return
        lock.raise_if_lost(self._path)
        with writing(self._local), open(self._local, "a", encoding="ascii") as file:
            file.write("".join(map(_line, redaction.hide(list(records)))))
        self._stale = True
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            with retried_later():
                self.flush()

    def rewind(self, step: int) -> None:
        """Drops the records after `step`, which the resumed run will write again."""
        if self._kept and self._local.exists():
            kept = self._local.with_name(f".{self._local.name}.partial")
            with writing(self._local), open(kept, "w", encoding="ascii") as file:
                file.writelines(_line(record) for record in self.read() if record["step"] <= step)
            kept.replace(self._local)
            self._stale = True

    def flush(self) -> None:
        """Makes the records durable."""
        if self._stale:
            with writing(self._path):
                if self._local != self._path:
                    self._local.copy(self._path, overwrite=True)
                else:
                    with open(self._local, "a") as file:
                        os.fsync(file.fileno())
        self._uploaded, self._stale = time.monotonic(), False


def _line(record: Fields) -> str:
    return json.dumps(record, default=str) + "\n"
