"""Digests of tasks, which are the same in every process and every release."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence

from tpu_grpo.records import Task

DIGITS = 16
"""The length of a digest."""


def fingerprint(tasks: Sequence[Task]) -> str:
    """Of the tasks' ids, messages and columns."""
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(_as_bytes((task.id, task.messages, task.columns)))
    return f"{len(tasks)} tasks, digest {digest.hexdigest()[:DIGITS]}"


def digest_of(content: object) -> str:
    """Of anything that a task may hold."""
    return hashlib.sha256(_as_bytes(content)).hexdigest()[:DIGITS]


def _as_bytes(content: object) -> bytes:
    try:
        return _encode(content).encode()
    except TypeError:  # a key that JSON cannot hold, such as a tuple
        return _encode(_alike_in_every_process(content)).encode()


def _alike_in_every_process(value: object) -> object:
    """What stands in a fingerprint for a value that is not JSON. A set's order and an object's address would differ."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(_alike_in_every_process, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_alike_in_every_process, value), key=repr)
    if isinstance(value, dict):
        return _alike_in_every_process(list(value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
        return _alike_in_every_process([type(value).__name__, shown])
    return str(value) if isinstance(value, bytes) else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


_encode = json.JSONEncoder(default=_alike_in_every_process).encode
