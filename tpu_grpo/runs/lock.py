"""One live run a folder. Neither kind of lock outlives its process."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

import fsspec
from etils import epath

from tpu_grpo.errors import InputError, RunError
from tpu_grpo.system import terminal
from tpu_grpo.tasks import buckets

HEARTBEAT_SECONDS = 10.0
_SILENT_BEATS = 3
_ABSENT = "0"  # the generation of an object that does not exist


class LeaseLost(RunError):
    """Another run has taken this one's folder."""


def lock(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Holds the folder for this run, or raises InputError if a live run has it."""
    path = folder / ".lock"
    return _leased(path) if buckets.is_bucket(folder) else _file_lock(path)


def raise_if_lost(path: epath.Path, *, ask: bool = False) -> None:
    """Raises LeaseLost if the path is in a folder that this process has lost.

    With `ask` the bucket is asked now, as a write needs: the last heartbeat may be long ago.
    """
    for folder, lease in list(_leases.items()):
        if folder == path or folder in path.parents:
            if ask:
                lease.confirm()
            if lease.lost:
                raise LeaseLost(
                    f"This run no longer holds the lock of {folder}: another run has taken the folder, or the lock "
                    "was deleted. This one stops, and writes nothing more there."
                )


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


class _Lease:
    """A bucket has no locks. The owner keeps rewriting a file; one that stays the same is abandoned.

    Each change names the generation of the file that it replaces, so a request that arrives late changes nothing.
    gcsfs's files cannot do that, hence the plain requests.
    """

    def __init__(self, path: epath.Path) -> None:
        self.lost = False
        self._path, self._owner = path, uuid.uuid4().hex
        self._bucket, self._key = buckets.split(path)
        self._store = fsspec.filesystem("gs")

    def take(self) -> None:
        seen = self._generation()
        if seen != _ABSENT:
            terminal.say(f"Checking whether the run that locked {self._path.parent} is still alive.")
            for _ in range(_SILENT_BEATS * 5):
                time.sleep(HEARTBEAT_SECONDS / 5)
                now = self._generation()
                if now == _ABSENT:
                    seen = now
                    break
                if now != seen:
                    raise _taken(self._path)
        self._replace(seen)
        if not self.confirm():  # of two runs that start together, the first writer goes on
            raise _taken(self._path)

    def confirm(self) -> bool:
        """Whether the file still names this owner. A lease that was lost stays lost."""
        if not self.lost:
            try:
                is_ours = self._store.cat_file(str(self._path)).startswith(self._owner.encode())
            except FileNotFoundError:
                is_ours = False
            if not is_ours:
                self.lost = True
        return not self.lost

    def renew(self) -> None:
        generation = self._generation()
        if self.confirm():
            self._replace(generation)

    def release(self) -> None:
        generation = self._generation()
        if self.confirm():
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                self._store.call("DELETE", "b/{}/o/{}", self._bucket, self._key, ifGenerationMatch=generation)

    def _generation(self) -> str:
        try:
            return str(self._store.call("GET", "b/{}/o/{}", self._bucket, self._key, json_out=True)["generation"])
        except FileNotFoundError:
            return _ABSENT

    def _replace(self, generation: str) -> None:
        url = self._store.base.replace("/storage/v1/", "/upload/storage/v1/") + "b/{}/o"
        text = f"{self._owner} {time.time()}".encode()
        # The file has changed meanwhile, if only by a retry of this same request. `confirm` tells whose it is.
        with contextlib.suppress(FileExistsError):
            self._store.call(
                "POST", url, self._bucket, uploadType="media", name=self._key, ifGenerationMatch=generation, data=text
            )


_leases: dict[epath.Path, _Lease] = {}
"""This process's, by folder."""


@contextlib.contextmanager
def _leased(path: epath.Path) -> Iterator[None]:
    with buckets.explained(path):
        lease = _Lease(path)
        lease.take()
    done = threading.Event()

    def beat() -> None:
        while not (done.wait(HEARTBEAT_SECONDS) or lease.lost):
            with _only_warned(f"Could not renew the lock {path}"):
                lease.renew()

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    _leases[path.parent] = lease
    try:
        yield
    finally:
        del _leases[path.parent]
        done.set()
        heart.join()
        with _only_warned(f"Could not remove the lock {path}, so the next start will wait for it to lapse"):
            lease.release()


@contextlib.contextmanager
def _only_warned(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # gcsfs passes on the errors of aiohttp, requests, Google's auth and json as they are
        terminal.warn(f"{what}: {str(error) or type(error).__name__}")
