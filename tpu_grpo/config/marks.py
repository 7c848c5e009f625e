"""Finds the settings that the schema marks as holding paths, code or secrets, and moves their paths. Imports no JAX."""

import os
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic.fields import FieldInfo

from tpu_grpo.config.schema import Config, Holds, Section
from tpu_grpo.protocols import Fields

FILE_FUNCTION = re.compile(r"(.+\.py)(:\w+)", re.DOTALL)
"""Code in a file, as `file.py:name`."""


class Marked(NamedTuple):
    """A marked setting that has a value, which is `section[name]`."""

    key: str
    holds: Holds
    section: Fields
    name: str


def inner_section(field: FieldInfo) -> type[Section] | None:
    """The section that this field is, or is a list of."""
    options = [field.annotation, *typing.get_args(field.annotation)]
    return next((each for each in options if isinstance(each, type) and issubclass(each, Section)), None)


def marked(values: object, section: type[Section] = Config, prefix: str = "") -> Iterator[Marked]:
    """The marked settings among a config's plain values, which need not be valid."""
    if isinstance(values, list | tuple):
        for index, item in enumerate(values):
            yield from marked(item, section, f"{prefix}{index}.")
    elif isinstance(values, dict):
        for name, field in section.model_fields.items():
            holds, inner = [each for each in field.metadata if isinstance(each, Holds)], inner_section(field)
            if inner:
                yield from marked(values.get(name), inner, f"{prefix}{name}.")
            elif holds and values.get(name) is not None:
                yield Marked(prefix + name, holds[0], values, name)


def resolve_paths(values: Fields, base: Path) -> None:
    """Makes absolute each path that exists under `base`. Any other may be a Hub id, or be found elsewhere."""

    def path(value: object) -> object:
        found = base / os.path.expanduser(value) if isinstance(value, str) and value else None
        return str(found.absolute()) if found and os.path.exists(found) else value

    def code(value: object) -> object:
        found = FILE_FUNCTION.fullmatch(value) if isinstance(value, str) else None
        return f"{path(found[1])}{found[2]}" if found else value

    for _, holds, section, name in marked(values):
        value = section[name]
        if holds in (Holds.DATA, Holds.MODEL) and value != "toy":
            section[name] = path(value)
        elif Holds.CODE in holds:
            section[name] = {key: code(item) for key, item in value.items()} if isinstance(value, dict) else code(value)
        elif Holds.COMMAND in holds and isinstance(value, list):  # only files: `python` may also be a folder's name
            section[name] = [path(word) if os.path.isfile(base / str(word)) else word for word in value]


def drop_folders(values: Fields) -> None:
    """Leaves only the names of the files that the settings name by an absolute path, since a project may move."""

    def short(value: object) -> object:
        if isinstance(value, dict):
            return {key: short(item) for key, item in value.items()}
        if isinstance(value, list):
            return [short(item) for item in value]
        if isinstance(value, str) and os.path.isabs(value) and (".py:" in value or os.path.isfile(value)):
            return os.path.basename(value)
        return value

    for _, _, section, name in marked(values):
        section[name] = short(section[name])
