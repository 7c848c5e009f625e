"""The neighbouring files that a user's Python file needs, found without running it."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tpu_grpo.errors import InputError


def module_files(name: str, folder: Path) -> list[Path]:
    """The files under `folder` that `import name` runs."""
    found = []
    for part in filter(None, name.split(".")):
        folder /= part
        candidates = [file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if file.is_file()]
        if candidates:
            found.append(candidates[0])  # a package hides a module of the same name
    return found


def is_provided(name: str) -> bool:
    """Whether every image has this module, even if the current folder is a checkout that has it too."""
    return name.partition(".")[0] in {"tpu_grpo", *sys.stdlib_module_names}


def imported_files(start: Iterable[Path], folders: Sequence[Path]) -> dict[Path, Path]:
    """What these files import, directly or not, each with the first of the `folders` that provides it."""
    found: dict[Path, Path] = {}
    waiting = list(start)
    while waiting:
        file = waiting.pop()
        for name, level in _imports(_nodes(file)):
            if level > 0:  # a relative import
                places = file.parents[level - 1 : level]
            elif is_provided(name):
                continue
            else:
                places = folders
            for folder in places:
                files = module_files(name, folder)
                waiting += [each for each in files if each not in found]
                found = dict.fromkeys(files, folder) | found
                if files:
                    break
    return found


def outside_imports(file: Path, folders: Sequence[Path]) -> list[str]:
    """The top-level modules that the file needs, and that neither its own folder nor one of the `folders` has."""
    nodes = list(_nodes(file))
    optional = {inner for node in nodes for line in _optional_lines(node) for inner in ast.walk(line)}
    names = [name for name, level in _imports(node for node in nodes if node not in optional) if level == 0]
    outside = [name for name in names if not any(module_files(name, each) for each in (file.parent, *folders))]
    return sorted({name.partition(".")[0] for name in outside})


def mentioned_files(file: Path) -> set[Path]:
    """The files that a string in the code names, beside it or in the current folder."""
    texts = [node.value for node in _nodes(file) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    paths = {folder / text for text in texts if not os.path.isabs(text) for folder in (file.parent, Path.cwd())}
    # Unlike Path.is_file, this accepts any text, however long.
    return {Path(os.path.normpath(path)) for path in paths if os.path.isfile(path)}


def _optional_lines(node: ast.AST) -> list[ast.stmt]:
    """The body of an `if TYPE_CHECKING`, or of a `try` that expects a missing module."""
    if isinstance(node, ast.If) and ast.unparse(node.test).rpartition(".")[2] == "TYPE_CHECKING":
        return node.body
    if isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
        return node.body if "ImportError" in caught or "ModuleNotFoundError" in caught else []
    return []


def _imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, int]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):  # each name may be a submodule
            yield from ((f"{node.module or ''}.{alias.name}", node.level) for alias in node.names)


def _nodes(file: Path) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(file.read_bytes(), str(file)))
    except SyntaxError as error:
        line = f", line {error.lineno}," if error.lineno else ""
        raise InputError(f"{file}{line} is not valid Python: {error.msg}. Correct it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
