"""One live run a folder. Neither kind of lock outlives its process."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from tpu_grpo.errors import InputError
from tpu_grpo.runs import storage
from tpu_grpo.system import terminal

HEARTBEAT_SECONDS = 10.0
_SILENT_BEATS = 3


def lock(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Holds the folder for this run, or raises InputError if a live run has it."""
    path = folder / ".lock"
    return _file_lock(path) if storage.is_local(folder) else _lease(path)


def _taken(path: epath.Path) -> InputError:
    return InputError(f"Another run is using {path.parent}. Stop it, or choose another run.dir.")


@contextlib.contextmanager
def _file_lock(path: epath.Path) -> Iterator[None]:
    with open(path, "a") as file:
        try:
            # Unlike flock's, this lock is not inherited by forked children, which can outlive a killed run.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _taken(path) from None
        yield


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
    """An object store has no locks. The owner keeps rewriting a file; one that stays the same is abandoned."""

    def read() -> str | None:
        try:
            return path.read_text()
        except FileNotFoundError:
            return None

    seen = read()
    if seen is not None:
        terminal.say(f"Checking whether the run that locked {path.parent} is still alive.")
        for _ in range(_SILENT_BEATS * 5):
            time.sleep(HEARTBEAT_SECONDS / 5)
            now = read()
            if now is None:
                break
            if now != seen:
                raise _taken(path)
    owner, done = uuid.uuid4().hex, threading.Event()
    storage.write_whole(path, owner)
    time.sleep(HEARTBEAT_SECONDS / 5)  # of two runs that start together, the later writer goes on
    if read() != owner:
        raise _taken(path)

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            try:
                path.write_text(f"{owner} {time.time()}")
            except storage.ERRORS as error:
                terminal.warn(f"Could not renew the lock {path}: {error}")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        path.unlink(missing_ok=True)
