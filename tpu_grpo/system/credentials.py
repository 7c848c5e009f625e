"""Secrets that a config names as `${env:NAME}`, and values that are plainly credentials."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_grpo.errors import InputError
from tpu_grpo.records import Task

REFERENCE = re.compile(r"\$\{env:(\w+)\}", re.ASCII)
"""How a config names a secret."""
SHORTEST = 8
"""Of a value that is taken for a secret without being named. Anything shorter is a placeholder, such as EMPTY."""

# These are matched against a name in lower case, with only its letters.
_PASSWORD = re.compile("(password|passwd|passphrase)$")
_SURE = re.compile(
    f"{_PASSWORD.pattern}|(secret|credentials?|authorization|cookie"
    "|(api|access|secret|private|subscription|account)keys?|(api|access|auth|bearer|refresh|session|hf|hub)token)$"
)
_UNSURE = re.compile("(key|token|auth|^sig)$")  # judge_key, but also answer_key and eos_token
_ONE_WORD = re.compile(r"[\w.+/=~:%-]+")
_PLAIN_WORDS = re.compile(r"[a-zA-Z]{1,12}([ _./-][a-zA-Z]{1,12})*[_.]?\d{0,2}")

# A name and its value inside a text: a URL's query, a header, a DSN, a flag or JSON.
_PAIR = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]++)["']? ?[=:] ?["']?(?:(?i:bearer|basic) )?(?=(?P<value>[^\s"'&;,]{1,2048}))"""
)
_URL_LOGIN = re.compile(r"://(?P<user>[^/\s:@]*+)(?::(?P<password>[^/\s@]++))?@")
_KNOWN_FORM = re.compile(
    r"(?<=\b[Bb]earer )[\w.+/=~-]{8,}"
    r"|\b(?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|eyJ)[\w.-]{16,}"  # as their issuers start them
    r"|(?<=PRIVATE KEY-----)[\w\s+/=]{16,}"
)


def names_in(settings: Any) -> set[str]:
    """The variables that the settings' texts refer to."""
    return {name for _, _, value in _leaves(settings) if isinstance(value, str) for name in REFERENCE.findall(value)}


def resolve(settings: Any, key: str) -> Any:
    """A copy of the settings under `key`, with each `${env:NAME}` replaced by that variable's value."""

    def value_of(reference: re.Match[str]) -> str:
        if not os.environ.get(reference[1]):
            raise InputError(f"{key} uses {reference[0]}, but the environment variable {reference[1]} is not set.")
        return os.environ[reference[1]]

    if isinstance(settings, dict):
        return {name: resolve(item, f"{key}.{name}") for name, item in settings.items()}
    if isinstance(settings, list | tuple):
        return type(settings)(resolve(item, f"{key}.{index}") for index, item in enumerate(settings))
    return REFERENCE.sub(value_of, settings) if isinstance(settings, str) else settings


def is_credentials_name(name: str) -> bool:
    """Whether a value under this name surely only grants access, as `api_key` does and `answer_key` does not."""
    return bool(_SURE.search(_letters(name)))


def is_secret(name: str, value: Any) -> bool:
    """Whether to hide the whole value. Under a name that may be innocent, it must read as no word or markup."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "" or REFERENCE.search(str(value)):
        return False
    return is_credentials_name(name) or (bool(_UNSURE.search(_letters(name))) and _looks_made_up(str(value)))


def literals(settings: Any, name: str = "") -> Iterator[tuple[str, str, bool]]:
    """Each secret that is written out: its dotted key, its text, and whether it is plainly a credential.

    Plain words under a name such as `secret` or `api_key` are not: they may be a game's word, or a placeholder.
    """
    for key, label, value in _leaves(settings, name, name):
        pairs = [(label, value)]
        if isinstance(value, str):
            value = REFERENCE.sub("", value)
            pairs += [(found["name"], found["value"]) for found in _PAIR.finditer(value)]
            for login in _URL_LOGIN.finditer(value):
                pairs += [("password", login["password"] or ""), ("token", login["user"])]
            pairs += [("token", "".join(found.split())) for found in _KNOWN_FORM.findall(value)]
        for its_name, text in pairs:
            if is_secret(its_name, text):
                is_made_up = len(str(text)) >= SHORTEST and not _PLAIN_WORDS.fullmatch(str(text))
                yield key, str(text), is_made_up or bool(_PASSWORD.search(_letters(its_name)))


def in_columns(tasks: Sequence[Task]) -> dict[str, set[str]]:
    """The credentials of each column that is named for one, or that holds one in the first row."""

    def of(task: Task, column: str) -> list[str]:
        found = literals(task.columns.get(column), column)
        return [text for _, text, is_plain in found if is_plain and len(text) >= SHORTEST]

    names = set().union(*(task.columns for task in tasks)) - {"secret"}  # that is what a game's player must guess
    suspects = [name for name in sorted(names) if is_credentials_name(name) or of(tasks[0], name)]
    found = {name: {text for task in tasks for text in of(task, name)} for name in suspects}
    return {name: texts for name, texts in found.items() if texts}


def _leaves(settings: Any, key: str = "", name: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each single value, with its dotted key and the name that says what it is."""
    if isinstance(settings, dict):
        for part, item in settings.items():
            yield from _leaves(item, f"{key}.{part}".lstrip("."), str(part))
    elif isinstance(settings, list | tuple):
        for index, (before, item) in enumerate(zip(["", *settings], settings, strict=False)):
            is_flag = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before)  # as in --api-key VALUE
            yield from _leaves(item, f"{key}.{index}", before if is_flag else name)
    else:
        yield key, name, settings


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _looks_made_up(text: str) -> bool:
    return len(text) >= SHORTEST and bool(_ONE_WORD.fullmatch(text)) and not _PLAIN_WORDS.fullmatch(text)
