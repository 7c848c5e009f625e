"""Keeps keys, tokens and passwords out of what is shown or logged. Their names give them away."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

HIDDEN = "[hidden]"

_SHORTEST_PIECE = 16  # of a secret that a message has cut short
_SHORTEST = 8  # a placeholder such as EMPTY or none would also match ordinary text
# These are matched against a name in lower case, with only its letters.
_SURE = re.compile(
    "(secret|password|passwd|passphrase|credentials?|authorization|cookie"
    "|(api|access|secret|private|subscription)keys?|(api|access|auth|bearer|refresh|session|hf|hub)token)$"
)
_UNSURE = re.compile("(key|token|auth)$")  # judge_key, but also answer_key and eos_token
_UNSURE_VARIABLE = re.compile(r"(?i)(^|_)(keys?|token|auth|pat|pass|secret)(_|$)")  # also HF_TOKEN_WRITE
_ONE_WORD = re.compile(r"[\w.+/=~:-]+")
_PLAIN_WORDS = re.compile(r"[a-zA-Z]{1,12}([_./-][a-zA-Z]{1,12})*[_.]?\d{0,2}")
_ORDINARY = re.compile(r"[a-zA-Z]{1,12}|/[\w.-]+/[\w./-]+|https?://.*")  # one word, a path or an address
_URL_PASSWORD = re.compile(r"(?:://[^/\s:@]*:(?=[^/\s@]+@)|[?&](?:api_?)?(?:key|token)=)([^/\s@&]+)")

_in_configs: set[str] = set()


def remember(settings: Any) -> None:
    """From now on `hide` also hides the secrets among these settings."""
    _in_configs.update(_secrets(settings, ""))


def hide(value: Any) -> Any:
    """A text, or a record's texts, without the secrets of the environment and of the configs that were read."""
    secrets = _in_configs | _in_environment(tuple(os.environ.items()))
    return _replaced(value, _spellings(frozenset(secrets)))


def without_secrets(settings: Any, name: str = "") -> Any:
    """Settings that may be shown. Here a secret's place is known, so even a short one is hidden."""
    if isinstance(settings, dict):
        return {key: without_secrets(item, str(key)) for key, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_secrets(item, name) for item in settings]
    return HIDDEN if _is_secret(name, settings) else hide(settings)


def without_credentials(settings: Any, name: str = "") -> Any:
    """Settings without what surely only grants access. What may also be a real setting, such as `answer_key`, stays."""
    if isinstance(settings, dict):
        return {key: without_credentials(item, str(key)) for key, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_credentials(item, name) for item in settings]
    is_credential = isinstance(settings, str) and len(settings) >= _SHORTEST and _SURE.search(_letters(name))
    return HIDDEN if is_credential else settings


@contextlib.contextmanager
def hidden_in_prints() -> Iterator[None]:
    """Also hides secrets in what the user's own Python code prints meanwhile."""
    filters = {name: _Filter(getattr(sys, name)) for name in ("stdout", "stderr")}
    for name, installed in filters.items():
        setattr(sys, name, installed)
    try:
        yield
    finally:
        for name, installed in filters.items():
            if getattr(sys, name) is installed:  # unlike redirect_stdout, this leaves a stream of the user's in place
                setattr(sys, name, installed.stream)


class _Filter:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(hide(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _is_secret(name: str, value: Any) -> bool:
    """Under a name that may be innocent, only a value that reads as no word or markup counts."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    if _SURE.search(_letters(name)):
        return True
    text = str(value)
    looks_made_up = len(text) >= _SHORTEST and _ONE_WORD.fullmatch(text) and not _PLAIN_WORDS.fullmatch(text)
    return bool(looks_made_up and _UNSURE.search(_letters(name)))


def _secrets(settings: Any, name: str) -> Iterator[str]:
    if isinstance(settings, dict):
        for key, item in settings.items():
            yield from _secrets(item, str(key))
    elif isinstance(settings, list | tuple):
        for before, item in zip(["", *settings], settings, strict=False):
            is_flag = isinstance(before, str) and before.startswith("--")  # as in a command's --api-key VALUE
            yield from _secrets(item, before if is_flag else name)
    elif _is_secret(name, settings):
        yield str(settings)
    elif isinstance(settings, str):
        yield from _URL_PASSWORD.findall(settings)
        flag, equals, value = settings.partition("=")
        if equals and re.fullmatch(r"[\w-]+", flag) and _is_secret(flag, value):
            yield value


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> set[str]:
    secrets = set()
    for name, value in variables:
        secrets.update(_URL_PASSWORD.findall(value))
        is_odd_word = _ONE_WORD.fullmatch(value.strip()) and not _ORDINARY.fullmatch(value)
        named = _is_secret(name, value) or (_UNSURE_VARIABLE.search(name) and is_odd_word)
        if named and not os.path.isfile(value):  # GOOGLE_APPLICATION_CREDENTIALS only says where they are
            secrets.update([value, *value.split(",")])
    return secrets


@functools.lru_cache(maxsize=1)
def _spellings(secrets: frozenset[str]) -> list[str]:
    """As they are, as `repr` writes them, and without a leading Bearer. Longest first, since one may hold another."""
    spellings = set()
    for secret in map(str.strip, secrets):
        spellings |= {secret, repr(secret)[1:-1], re.sub(r"(?i)^(bearer|basic|token) +", "", secret)}
    return sorted((text for text in spellings if len(text) >= _SHORTEST), key=len, reverse=True)


def _replaced(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, HIDDEN)
        for secret in secrets:
            if secret[:_SHORTEST_PIECE] in value or secret[-_SHORTEST_PIECE:] in value:
                for length in range(len(secret) - 1, _SHORTEST_PIECE - 1, -1):
                    value = value.replace(secret[:length], HIDDEN).replace(secret[-length:], HIDDEN)
    return value
