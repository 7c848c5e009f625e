"""Secrets that a config names as `${env:NAME}`, and values that are plainly credentials."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from tpu_grpo.errors import InputError

REFERENCE = re.compile(r"\$\{env:(\w+)\}", re.ASCII)
"""How a config names a secret."""
SHORTEST = 8
"""Of a value that is taken for a secret without being named. Anything shorter is a placeholder, such as EMPTY."""

# These are matched against a name in lower case, with only its letters.
_PASSWORD = "password|passwd|passphrase"
_GRANTS_ACCESS = (
    f"{_PASSWORD}|secret|credentials?|authorization|cookie"
    "|(api|access|secret|private|subscription|account)keys?|(api|access|auth|bearer|refresh|session|hf|hub)token"
)
_SURE = re.compile(f"({_GRANTS_ACCESS})$")
_UNSURE = re.compile(f"{_GRANTS_ACCESS}|(key|token|auth|pass|pwd|^sig)$")  # judge_key, but also answer_key

_PLAIN_WORDS = re.compile(r"[a-zA-Z]{1,12}([ _./-][a-zA-Z]{1,12})*[_.]?\d{0,2}")
_UNBROKEN = re.compile(r"[^\s_./:<>|\\-]{12,}")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
_SWITCH = re.compile(r"(?i)yes|no|on|off|true|false|none|null|\d?")

# A name and its value inside a text: a URL's query, a header, a DSN, a command's flag or JSON.
_PAIR = re.compile(
    r"""(?<![\w-]) (?P<name>--[\w-]++(?=\ ) | [\w-]++(?=["']?\ ?[=:])) (?P<sign>["']?+\ ?+[=:]?+) \ ?+["']?+
    (?:(?i:bearer|basic|token)\ )?+ (?=(?P<value>[^\s"'&;,\\]{1,2048}))""",
    re.VERBOSE,
)
_URL_LOGIN = re.compile(r"://(?P<user>[^/\s:@]*+)(?::(?P<password>[^/\s@]++))?@")
_KNOWN_FORM = re.compile(
    r"(?<=\b[Bb]earer )[\w.+/=~-]{8,}"
    r"|\b(?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|eyJ)[\w.-]{16,}"  # as their issuers start them
    r"|(?<=PRIVATE KEY-----)[\w\s+/=]{16,}"
)


def names_in(settings: object) -> set[str]:
    """The variables that the settings' texts refer to."""
    return {name for _, _, value in _leaves(settings) if isinstance(value, str) for name in REFERENCE.findall(value)}


def map_values(settings: object, change: Callable[[str, Any], object], name: str = "") -> Any:
    """A copy of nested dicts and lists, with `change(name, value)` for each single value and the key above it."""
    if isinstance(settings, dict):
        return {key: map_values(item, change, str(key)) for key, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [map_values(item, change, name) for item in settings]
    return change(name, settings)


def resolve(settings: object, key: str) -> Any:
    """A copy of the settings under `key`, with each `${env:NAME}` replaced by that variable's value."""
    for place, _, value in _leaves(settings, key):
        for name in REFERENCE.findall(value) if isinstance(value, str) else ():
            if not os.environ.get(name):
                raise InputError(f"{place} uses ${{env:{name}}}, but the environment variable {name} is not set.")

    def filled(_: str, value: object) -> object:
        return REFERENCE.sub(lambda reference: os.environ[reference[1]], value) if isinstance(value, str) else value

    return map_values(settings, filled)


def is_credentials_name(name: str) -> bool:
    """Whether a value under this name surely only grants access, as `api_key` does and `answer_key` does not."""
    return bool(_SURE.search(_letters(name)))


def is_secret(name: str, value: object) -> bool:
    """Whether to hide the whole value. Under a name that may be innocent, it must look random."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "" or REFERENCE.search(str(value)):
        return False
    return is_credentials_name(name) or (bool(_UNSURE.search(_letters(name))) and looks_random(str(value)))


def literals(settings: object, name: str = "") -> Iterator[tuple[str, str, bool]]:
    """Each secret that is written out: its dotted key, its text, and whether it is plainly a credential.

    Plain words under a name such as `secret` or `api_key` are not: they may be a game's word, or a placeholder.
    """
    for key, label, value in _leaves(settings, name, name):
        for its_name, text, is_setting in [(label, value, True), *_pairs_in(value)]:
            if is_secret(its_name, text):
                is_made_up = len(str(text)) >= SHORTEST and not _PLAIN_WORDS.fullmatch(str(text))
                is_password = is_setting and re.search(f"({_PASSWORD})$", _letters(its_name))
                yield key, str(text), is_made_up or bool(is_password and not _SWITCH.fullmatch(str(text)))


def _pairs_in(value: object) -> Iterator[tuple[str, str, bool]]:
    """Each name and value inside a text, and whether that is surely a setting, as `name: value` in prose is not."""
    text = REFERENCE.sub("\n", value) if isinstance(value, str) else ""
    for pair in _PAIR.finditer(text):
        yield pair["name"], pair["value"], pair["sign"] != ":"
    for login in _URL_LOGIN.finditer(text):
        yield "password", login["password"] or "", True
        yield "token", login["user"], True
    for found in _KNOWN_FORM.findall(text):
        yield "secret", found.strip(), True


def _leaves(settings: object, key: str = "", name: str = "") -> Iterator[tuple[str, str, object]]:
    """Each single value, with its dotted key and the name that says what it is."""
    if isinstance(settings, dict):
        for part, item in settings.items():
            yield from _leaves(item, f"{key}.{part}".lstrip("."), name if is_credentials_name(name) else str(part))
    elif isinstance(settings, list | tuple):
        for index, (before, item) in enumerate(zip(["", *settings], settings, strict=False)):
            is_label = isinstance(before, str) and re.fullmatch(r"[\w-]+", before) and _UNSURE.search(_letters(before))
            yield from _leaves(item, f"{key}.{index}", before if is_label else name)  # as in --api-key VALUE
    else:
        yield key, name, settings


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def looks_random(text: str) -> bool:
    """Whether it is one word that holds a known form, a UUID, or 12 letters and digits with no break."""
    mixed = any(re.search(r"\d", run) and re.search("[a-zA-Z]", run) for run in _UNBROKEN.findall(text))
    return len(text.split()) == 1 and (mixed or bool(_UUID.search(text) or _KNOWN_FORM.search(text)))
