"""From a YAML file and `key=value` arguments to a Config. Imports no JAX."""

import os
import re
import typing
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tpu_grpo.config import limits
from tpu_grpo.config.marks import inner_section, resolve_paths
from tpu_grpo.config.schema import Config
from tpu_grpo.config.suggestions import suggest
from tpu_grpo.config.values import Section
from tpu_grpo.config.yaml_text import dump_yaml, parse_yaml
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields
from tpu_grpo.system import credentials, redaction

FORMAT_VERSION = 1
"""Of a run folder. Its config.yaml states it."""

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

type Override = str | tuple[str, object]
"""`key=value` as the command line has it, or a dotted key with its value."""

_PROBLEMS_SHOWN = 50
_EITHER_KEY = {"data": ("path", "sources"), "eval": ("path", "holdout", "sets"), "train": ("steps", "epochs")}
"""On the command line, one such key replaces the file's others."""
_NAMED_ITEMS = ("data.sources", "eval.sets")
_WHICH_ITEM = re.compile(r"(?:(?<=^data\.sources)|(?<=^eval\.sets))\.[^.]+(?=\.)")


def load_config(name: str | None = None, overrides: Sequence[Override] = ()) -> Config:
    """`name` is a path or a shipped config's name. A file's relative paths are looked up beside it first."""
    path = _find(name or "quickstart")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from error
    return parse_config(content, str(path), overrides, path.parent, path.stem)


def parse_config(
    content: bytes, source: str, overrides: Sequence[Override] = (), base: Path = Path(), name: str = "run"
) -> Config:
    """The config in a file's bytes. `source` names the file in errors, and `name` gives the default run.dir."""
    return build_config(parse_sections(content, source), source, overrides, base, name)


def parse_sections(content: bytes, source: str) -> Fields:
    """A config file's sections as plain values, not yet checked."""
    raw = parse_yaml(content, source) or {}
    if not isinstance(raw, dict):
        raise InputError(f"{source} must be a YAML mapping with sections such as model, data and rewards.")
    version = raw.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"{source} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    return {key: value for key, value in raw.items() if value is not None}


def build_config(
    sections: Fields,
    source: str,
    overrides: Sequence[Override] = (),
    base: Path = Path(),
    name: str = "run",
    unlimited: Collection[str] = (),
) -> Config:
    """Applies the overrides to a copy of the sections, looks relative paths up in `base`, and checks the result.

    A key in `unlimited` may exceed its limit, unless an override sets it.
    """
    raw = _unshared(sections)
    _resolve_paths(raw, base)
    _resolve_paths(raw, Path())
    settings = [_read_setting(each) if isinstance(each, str) else each for each in overrides]
    chosen = {key for key, value in settings if value is not None}
    for section, keys in _EITHER_KEY.items():
        if chosen & {f"{section}.{key}" for key in keys} and isinstance(raw.get(section), dict):
            raw[section] |= dict.fromkeys(keys)
    for key, value in settings:
        _apply(raw, key, _unshared(value))
        if limits.nests_too_deep(raw):
            raise InputError(f"In the setting {key:.60}, {limits.TOO_DEEP}.")
        _resolve_paths(raw, Path())
    redaction.remember(raw)
    run = raw.setdefault("run", {})
    if isinstance(run, dict) and run.get("dir") is None:
        run["dir"] = f"runs/{name}-seed{run['seed']}" if run.get("seed") else f"runs/{name}"
    try:
        config = Config.model_validate({"model": {}, "data": {}} | raw)
    except ValidationError as error:
        raise _refusal(source, _explain(error)) from None
    problems = limits.exceeded_limits(config, exempt=set(unlimited) - {key for key, _ in settings})
    if problems:
        raise _refusal(source, problems)
    return config


def override(config: Config, overrides: Sequence[Override]) -> Config:
    """The config with `key=value` settings applied."""
    return parse_config(dump_config(config).encode(), "the config", overrides)


def dump_config(config: Config) -> str:
    """The config as YAML, with every key, as a run folder stores it."""
    return dump_yaml({"format_version": FORMAT_VERSION} | config.model_dump())


def shown_config(config: Config) -> str:
    """The same without its secrets, for people to read."""
    return dump_yaml({"format_version": FORMAT_VERSION} | redaction.without_secrets(config.model_dump()))


def by_key(config: Config) -> Fields:
    """Each section's values under dotted keys, with `rewards` whole, and what a source or a set sets by its name."""
    sections = config.model_dump()
    values = {"rewards": sections.pop("rewards")}
    values |= {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    for items in _NAMED_ITEMS:
        for item in values.pop(items):
            name = item.pop("name")
            values |= {f"{items}.{name}.{key}": value for key, value in item.items() if value is not None}
    return values


def known_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Every dotted key with its type."""
    for name, field in section.model_fields.items():
        inner = inner_section(field)
        yield prefix + name, field.annotation
        if inner:
            yield from known_keys(inner, f"{prefix}{name}.")


def _unshared(values: object) -> Any:
    """A copy of plain values. Where YAML's aliases let two sources share rewards, an override then changes only one."""
    return credentials.map_values(values, lambda _, value: value)


def _find(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem in shipped:
        return shipped[stem]
    if path.is_dir():
        raise InputError(f"{name} is a folder, but no run has started there. Name a run folder or a config file.")
    if path.name == "config.yaml" or ("/" in stem and path.suffix.lower() not in (".yaml", ".yml", ".json")):
        raise InputError(f"There is no run folder {name.removesuffix('/config.yaml')!r}, and no config file {name!r}.")
    raise InputError(
        f"There is no config file {name!r}, nor such a run folder. The shipped configs are: {', '.join(shipped)}."
    )


def _read_setting(setting: str) -> tuple[str, object]:
    key, equals, text = setting.partition("=")
    if not equals or not key:
        raise InputError(f"Expected key=value, such as train.steps=10, not {setting!r}.")
    kind = _WHICH_ITEM.sub("", key)
    annotation = dict(known_keys()).get(kind)
    options = [annotation, *typing.get_args(annotation)] if typing.get_origin(annotation) is not dict else []
    # Text is taken as typed: "Answer: 4 # done" is a prompt, not a YAML mapping with a comment.
    is_text = any(map(_is_text_type, options)) or _is_text_argument(key, text)
    if typing.get_origin(annotation) is tuple and text.startswith("["):  # a list, and not its one item
        is_text = False
    value = text if is_text and text != "null" else parse_yaml(text, f"The value of {key}")
    if value is not None and (
        kind in ("data.task_ids", "data.sources.task_ids") or (key == "rollout.stop" and not is_text)
    ):
        value = yaml.load(text, yaml.BaseLoader)  # all text: 1.10 is not 1.1
    return key, value


def _apply(raw: Fields, key: str, value: object) -> None:
    is_known = key in dict(known_keys())
    *parents, last = key.split(".")
    node: Any = raw
    for part in parents:
        if isinstance(node, list):
            node = _item(node, part, key)
        elif isinstance(node, dict):
            if value is None and is_known and node is not raw and node.get(part) is None:
                return  # it is unset already, and making its section would turn on LoRA, say
            node[part] = node.get(part) or {}
            node = node[part]
        else:
            node = None
    if isinstance(node, list):
        raise InputError(f"Cannot set {key}: say of which item, as in {'.'.join(parents)}.0.KEY, or give a whole list.")
    if not isinstance(node, dict):
        raise InputError(f"Cannot set {key}: {'.'.join(parents)} is not a section.")
    node[last] = value
    if value is None and key in Config.model_fields:
        del node[last]


def _item(items: list[object], which: str, key: str) -> object:
    """The item of a list that has this name, or else this index."""
    names = {str(item["name"]): item for item in items if isinstance(item, dict) and item.get("name") is not None}
    found = {str(index): item for index, item in enumerate(items)} | names
    if which not in found:
        raise InputError(f"Cannot set {key}: there is no item {which!r}. The items are: {', '.join(names or found)}.")
    return found[which]


def _is_text_type(annotation: object) -> bool:
    if typing.get_origin(annotation) is typing.Annotated:
        annotation = typing.get_args(annotation)[0]
    return annotation is str


def _is_text_argument(key: str, text: str) -> bool:
    """Arguments have no type, so this goes by what YAML would spoil: a pattern, or bare text with a #."""
    has_bare_hash = "#" in text and text[0] not in "[{'\""
    return "args." in key and (key.endswith(".pattern") or has_bare_hash)


def _resolve_paths(raw: Fields, base: Path) -> None:
    """First gives each reward its long form, in which its function has a key."""
    for holder in _reward_holders(raw):
        rewards = holder["rewards"] if isinstance(holder["rewards"], list | tuple) else [holder["rewards"]]
        holder["rewards"] = [{"function": reward} if isinstance(reward, str) else reward for reward in rewards]
    resolve_paths(raw, base)


def _reward_holders(raw: Fields) -> list[Fields]:
    """Of a config's plain values, which need not be valid: the mappings that have `rewards`, itself or its sources."""
    sources = raw["data"].get("sources") if isinstance(raw.get("data"), dict) else None
    holders = [raw, *sources] if isinstance(sources, list | tuple) else [raw]
    return [each for each in holders if isinstance(each, dict) and each.get("rewards") is not None]


def _refusal(source: str, problems: Sequence[str]) -> InputError:
    lines = [f"  {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
    return InputError("\n".join([f"In {source} or its overrides:", *lines]))


def _explain(error: ValidationError) -> list[str]:
    problems: list[str] = []
    for item in error.errors()[:_PROBLEMS_SHOWN]:
        key = ".".join(map(str, item["loc"]))
        if item["type"] == "extra_forbidden" and key in dict(known_keys()):
            section, _, rest = key.partition(".")
            problems.insert(0, f"{key} is the command line's form. In a file, write {section}: {{{rest}: ...}}.")
        elif item["type"] == "extra_forbidden":
            problems.insert(0, f"{key} is not a setting.{_suggest(key, item['input'])}")
        elif item["type"] == "missing":
            problems.append(f"{key} is required.")
        elif item["type"] == "value_error":
            problems.append(f"{key}{': ' if key else ''}{item['ctx']['error']}")
        elif item["type"] != "too_short" or not item["input"]:  # a list also comes out short when its items fail
            problems.append(f"{key}: {item['msg'].replace('Input ', '')}, not {item['input']!r:.200}.")
    return problems


def _suggest(key: str, value: object) -> str:
    # Sources and sets repeat the keys of their sections, which are the likelier meaning anywhere else.
    elsewhere = tuple(f"{items}." for items in _NAMED_ITEMS if not key.startswith(f"{items}."))
    meant = suggest(key, value, [name for name, _ in known_keys() if not name.startswith(elsewhere)])
    return f" Did you mean {meant}?" if meant else " The settings are listed in docs/configuration.md."
