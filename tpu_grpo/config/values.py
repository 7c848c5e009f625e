"""What the schema is made of: the kinds of value that a setting may have, their marks, and a section's rules."""

import collections
import enum
import re
from collections.abc import Sequence
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tpu_grpo.protocols import Fields


class Holds(enum.Flag):
    """Marks a setting whose text is more than text. Loading, `launch`, secrets and digests all go by these marks."""

    DATA = enum.auto()
    """A file, a folder, a URL or a Hub id."""
    MODEL = enum.auto()
    """The same, but too large to travel with the config."""
    CODE = enum.auto()
    """`file.py:name`, `module:name` or a built-in's name."""
    COMMAND = enum.auto()
    """Words, of which any may be a file."""
    ARGUMENTS = enum.auto()
    """Values by name, whose meaning only their reader knows. Another mark beside this says what they may be."""
    SECRETS = enum.auto()
    """It may say `${env:NAME}`. In any other setting, that is plain text."""


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float | dict) else value


def _words(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("write a list of words, such as [python, agent.py]; no shell reads it")
    return value


def _items(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("write a list, with a dash before each item, as in `- {name: math, path: math.jsonl}`")
    return value


def _with_distinct_names(items: Sequence[Any]) -> Sequence[Any]:
    names = collections.Counter(item.name.casefold() for item in items)  # some file systems ignore case
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"{count} of them are called {name!r}. Give each its own name")
    return items


def _one_word(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name):
        raise ValueError(
            f"{name!r:.80} also names metrics and files, so use up to 64 letters, digits, hyphens and underscores"
        )
    return name


Listed = BeforeValidator(_listed)
"""Marks a list for which its one item may stand."""
Items = BeforeValidator(_items)
"""Marks a list that nothing else may stand for."""
Named = AfterValidator(_with_distinct_names)
"""Marks a list of sections that are known by their `name`."""

Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Weight = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(gt=0, le=1)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Label = Annotated[str, AfterValidator(_one_word)]
TaskIds = Annotated[tuple[str, ...], Listed, Field(min_length=1)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]
Code = Annotated[Name | None, Holds.CODE]
Arguments = Annotated[Fields, Holds.ARGUMENTS | Holds.SECRETS]


class Section(BaseModel):
    """A part of the config. docs/configuration.md gives each key's meaning."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_unsets(cls, value: object) -> object:
        """Where None has no meaning of its own, it stands for the default."""
        if not isinstance(value, dict):
            return value
        never_none = {name for name, field in cls.model_fields.items() if type(None) not in get_args(field.annotation)}
        return {key: item for key, item in value.items() if item is not None or key not in never_none}
