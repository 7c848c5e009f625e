"""The task sets that reasoning-gym generates, named as in `reasoning-gym:chain_sum?size=1000&max_terms=3`."""

import difflib
import functools
import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING

import yaml

from tpu_grpo.errors import InputError
from tpu_grpo.tasks.rows import PlacedRow

if TYPE_CHECKING:  # optional
    from reasoning_gym.dataset import ProceduralDataset

GYM_PREFIX = "reasoning-gym:"
"""Starts a `data.path` or `eval.path` that names such a set."""


def gym_rows(path: str) -> Iterator[PlacedRow]:
    """Each entry as a row. `gym_set` says which set made it, for the reward."""
    entries = gym_set(path)
    for index in range(len(entries)):
        yield f"{path}, entry", index, entries[index] | {"gym_set": path}


@functools.cache
def gym_set(path: str) -> "ProceduralDataset":
    """The library's own data set. Its seed is 0 unless the path gives one, so that a run can resume."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise InputError(f"{path} needs the library: pip install reasoning-gym ({error}).") from error
    name, _, query = path.removeprefix(GYM_PREFIX).partition("?")
    if name not in DATASETS:
        close = difflib.get_close_matches(name, DATASETS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(sorted(DATASETS))}."
        raise InputError(f"{path}: reasoning-gym has no set {name!r}. {hint}")
    try:
        options = {key: yaml.safe_load(value) for key, value in _pairs(query)}
        if options.get("seed") is None:
            options["seed"] = 0
        return create_dataset(name, **options)
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:  # the library checks with `assert`
        known = ", ".join(DATASETS[name][1].__dataclass_fields__)
        raise InputError(f"{path}: {error}. Write the options as ?key=value&key=value, among: {known}.") from error


def _pairs(query: str) -> list[tuple[str, str]]:
    """In a URL a plus stands for a space. Here it is an operator that several sets take as an option."""
    return urllib.parse.parse_qsl(query.replace("+", "%2B"), keep_blank_values=True, strict_parsing=True)
