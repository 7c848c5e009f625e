"""Keeps keys, tokens and passwords out of what is shown or logged, by their values."""

import contextlib
import functools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from tpu_grpo.system import credentials

HIDDEN = "[hidden]"

_SHORTEST_PIECE = 16  # of a secret that a message has cut short
_SHORTEST_NAMED = 4  # anything shorter would also match ordinary text
_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(keys?|token|auth|pat|pass|secret)(_|$)")  # also HF_TOKEN_WRITE
_ORDINARY = re.compile(r"[a-zA-Z]{1,12}|/[\w.-]+/[\w./-]+|https?://.*|.*[^\w.+/=~:-].*")  # a word, path, URL or text

_in_inputs: set[str] = set()
_named_variables: set[str] = set()


def remember(settings: object) -> None:
    """From now on `hide` also hides the secrets that these settings name, or write out."""
    _named_variables.update(credentials.names_in(settings))
    _in_inputs.update(text for _, text, _ in credentials.literals(settings) if len(text) >= credentials.SHORTEST)


def remember_values(secrets: Iterable[str]) -> None:
    """Likewise for these texts."""
    _in_inputs.update(secrets)


def hide(value: object) -> Any:
    """A text, or a record's texts, without the secrets of the environment and of the inputs that were read."""
    named = {os.environ.get(name, "") for name in _named_variables}
    secrets = _in_inputs | named | _in_environment(tuple(os.environ.items()))
    spellings = _spellings(frozenset(secrets))
    return credentials.map_values(value, lambda _, each: _replaced(each, spellings) if isinstance(each, str) else each)


def without_secrets(settings: object) -> Any:
    """Settings that may be shown. Here a secret's place is known, so even a short one is hidden."""
    return credentials.map_values(
        settings, lambda name, each: HIDDEN if credentials.is_secret(name, each) else hide(each)
    )


def without_credentials(settings: object) -> Any:
    """Settings without what surely only grants access. What may also be a real setting, such as `answer_key`, stays."""

    def shown(name: str, value: object) -> object:
        is_long_text = isinstance(value, str) and len(value) >= credentials.SHORTEST
        return HIDDEN if is_long_text and credentials.is_credentials_name(name) else value

    return credentials.map_values(settings, shown)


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

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> set[str]:
    """Libraries read their own variables, such as HF_TOKEN, which no config names."""
    secrets: set[str] = set()
    for name, value in variables:
        if os.path.isfile(value):  # GOOGLE_APPLICATION_CREDENTIALS only says where they are
            continue
        secrets.update(text for _, text, _ in credentials.literals(value))
        if credentials.is_secret(name, value) or (
            _SECRET_VARIABLE.search(name) and not _ORDINARY.fullmatch(value.strip())
        ):
            secrets.update([value, *value.split(",")])
    return {secret for secret in secrets if len(secret.strip()) >= credentials.SHORTEST}


@functools.lru_cache(maxsize=1)
def _spellings(secrets: frozenset[str]) -> list[str]:
    """As they are, without a leading Bearer, and as `repr`, JSON or a URL has them. Longest first."""
    spellings = set()
    for secret in map(str.strip, secrets):
        spellings |= {secret, re.sub(r"(?i)^(bearer|basic|token) +", "", secret)}
        spellings |= {repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        spellings |= {quote(secret, errors="replace") for quote in (urllib.parse.quote, urllib.parse.quote_plus)}
    return sorted((text for text in spellings if len(text) >= _SHORTEST_NAMED), key=len, reverse=True)


def _replaced(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    for secret in secrets:
        if secret[:_SHORTEST_PIECE] in text or secret[-_SHORTEST_PIECE:] in text:
            for length in range(len(secret) - 1, _SHORTEST_PIECE - 1, -1):
                text = text.replace(secret[:length], HIDDEN).replace(secret[-length:], HIDDEN)
    return text
