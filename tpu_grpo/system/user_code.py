"""Loading a function or class that a config names as `file.py:name` or `module:name`."""

import difflib
import functools
import importlib.util
import inspect
import os
import sys
import traceback
import zlib
from collections.abc import Collection, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from tpu_grpo.errors import InputError, classified, may_pass
from tpu_grpo.protocols import UserFunction
from tpu_grpo.system import redaction


def load_callable(
    spec: str, label: str, built_in: Mapping[str, UserFunction] | None = None, *, classes: bool = False
) -> UserFunction:
    """`label` says in an error what the spec is for."""
    built_in = built_in or {}
    if spec in built_in:
        return built_in[spec]
    location, _, name = spec.rpartition(":")
    kind, kinds = ("class", "classes") if classes else ("function", "functions")
    if not location or not name:
        others = f" or one of: {', '.join(built_in)}" if built_in else ""
        raise InputError(
            f"Unknown {label[0].lower()}{label[1:]} {spec!r}.{_suggestion(spec, built_in)} "
            f"Write 'file.py:{kind}', 'module:{kind}'{others}."
        )
    module = _import(location, f"{label} {spec!r}")
    found = getattr(module, name, None)
    if not callable(found) or (inspect.isclass(found) and not classes):
        is_wanted = inspect.isclass if classes else inspect.isfunction
        names = [key for key, value in vars(module).items() if is_wanted(value)]
        raise InputError(
            f"{label} {spec!r}: {location} has no {kind} {name!r}.{_suggestion(name, names)} "
            f"Its {kinds} are: {', '.join(names) or 'none'}."
        )
    return found


def describe_exception(error: BaseException, function: UserFunction | None = None) -> str:
    """The exception and where it came from, preferably the last line reached in the function's own file."""
    while isinstance(error, BaseExceptionGroup):  # its own text only counts its members, of which a bug matters most
        error = min(error.exceptions, key=may_pass)
    frames = traceback.extract_tb(error.__traceback__)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    own = [frame for frame in frames if code and frame.filename == code.co_filename]
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if not frames:
        return text
    frame = (own or frames)[-1]
    if frame.filename.startswith("<") or frame.filename == importlib.__file__:
        return text
    return f"{text} ({frame.filename}, line {frame.lineno})"


def _suggestion(name: str, options: Collection[str]) -> str:
    close = difflib.get_close_matches(name, options, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _import(location: str, subject: str) -> ModuleType:
    is_file = location.endswith(".py")
    path = Path(location).expanduser().resolve()
    if is_file and not path.is_file():
        raise InputError(f"{subject}: no such file as {path}. Correct the path.")
    # As for a script, neighbours are importable. They come first for the user's own imports, and last for a library's.
    folder = str(path.parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    _put_neighbours_first(folder)
    try:
        with redaction.hidden_in_prints():  # an agent's process shares the terminal while it imports
            return _import_file(path, path.read_bytes()) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:  # Importing runs the user's code, which can raise anything.
        raise classified(
            error,
            f"{subject}: importing {location} raised {describe_exception(error)}. "
            "Correct the name or the code, or install what it needs.",
        ) from error


@functools.cache
def _put_neighbours_first(folder: str) -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Neighbours(folder))


class _Neighbours:
    """Finds a module in the user's folder before an installed one of its name, when code from that folder asks."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._found: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        asker = next((each for each in frames if not _name_of(each).startswith(("importlib", "_frozen"))), None)
        if path is not None or asker is None or not self._is_the_users(asker):
            return None
        spec = PathFinder.find_spec(name, [self._folder])
        if spec is None or spec.origin is None:  # as in plain Python, a folder without __init__.py comes last
            return None
        self._found.add(name)
        return spec

    def _is_the_users(self, frame: FrameType) -> bool:
        is_beside = os.path.dirname(frame.f_code.co_filename) == self._folder
        return is_beside or frame.f_code is _import.__code__ or _name_of(frame).partition(".")[0] in self._found


def _name_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Cached, so that the functions of one file share its state until the file is edited."""
    # Under its own name if that is free, so that a process which the function spawns can import it too.
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem not in sys.modules else None
    name = path.stem if spec and spec.origin == str(path) else f"_user_{zlib.crc32(bytes(path)):08x}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module  # Dataclasses and pickle look the module up by its name.
    exec(compile(source, path, "exec"), vars(module))
    return module
