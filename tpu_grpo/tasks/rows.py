"""From the rows of any source to tasks: the prompt, the id and the other columns."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tpu_grpo.config.limits import TOO_DEEP, nests_too_deep
from tpu_grpo.errors import InputError
from tpu_grpo.records import Message, Task

# A row's source and its position there, such as ("train.csv, line", 7), and then its values.
type Row = tuple[str, int, dict[str, Any]]

ID_COLUMNS = ("id", "task_id")
_ROLES = ("system", "user", "assistant", "tool", "ipython")
_IMAGE_COLUMNS = {"image", "images", "image_url", "image_urls", "image_path", "image_paths", "pixel_values"}
_PICTURE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|avif|heic|dcm|npy)(?![\w./:-])"  # a file's name
    r"|^\W*(https?://|data:image/|bytes['\"]:)"  # an address, or a picture of `datasets` in a table's cell
    r"|^[a-z0-9+/]{80}",  # base64
    re.IGNORECASE,
)
_SERIALISED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")


def column_key(name: str) -> str:
    """The form in which names are compared, so that `Task ID` matches `task_id`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def prompt_keys(prompt_column: str | None) -> tuple[str, ...]:
    """The columns that may hold the prompt, in order of preference, as `column_key` writes them."""
    return ("prompt", "question") if prompt_column is None else (column_key(prompt_column),)


def missing_prompt(prompt_column: str | None, found: Iterable[str]) -> str:
    """The message for data that has the columns `found` and no prompt column."""
    wanted = "'prompt' or 'question'" if prompt_column is None else repr(prompt_column)
    names = ", ".join(repr(name[:40]) for name in list(found)[:20]) or "nothing"
    return f"no {wanted} column; found {names}. Set data.prompt_column to the column that holds the prompt."


def image_refusal(what: str) -> str:
    """The message for data with images. `what` says where they are."""
    return f"image input is not supported ({what}). Only text models can be trained; use text-only data."


@dataclass(frozen=True, slots=True)
class _Layout:
    """What each key of a row is for. It is worked out once for each distinct set of keys."""

    prompts: tuple[str, ...]
    id: str | None
    images: tuple[str, ...]
    # Every task takes its column names from here, so a million rows share one copy of each.
    names: dict[str, str]


def rows_to_tasks(rows: Iterable[Row], prompt_column: str | None) -> list[Task]:
    """One task for each row. An error names the row's source and position."""
    tasks: list[Task] = []
    layouts: dict[tuple[str, ...], _Layout] = {}
    first_use: dict[str, int] = {}
    for source, number, row in rows:
        try:
            keys = tuple(row)
            layout = layouts.get(keys)
            if layout is None:
                layout = layouts[keys] = _layout(keys, prompt_column)
            task_id = _task_id(row[layout.id]) if layout.id else None
            has_id = task_id is not None
            earlier_rows_have_ids = bool(first_use)
            if tasks and has_id != earlier_rows_have_ids:
                raise InputError("some rows have an id and some have none. Give every row an id, or no row.")
            if task_id in first_use:
                line_or_row = source.split()[-1]
                raise InputError(
                    f"id {task_id!r} was already used at {line_or_row} {first_use[task_id]}. "
                    "Make the ids unique, or rename the column to number the tasks by position."
                )
            if task_id is not None:
                first_use[task_id] = number
            tasks.append(_task(task_id or str(len(tasks)), row, layout))
        except InputError as error:
            raise InputError(f"{source} {number}: {error}") from None
    return tasks


def _layout(keys: tuple[str, ...], prompt_column: str | None) -> _Layout:
    wanted = prompt_keys(prompt_column)
    known = {*wanted, *ID_COLUMNS, "name", "answer"}
    names = {key: column_key(key) if column_key(key) in known else key.strip() for key in keys}
    original: dict[str, str] = {}
    for key, name in names.items():
        if original.setdefault(name, key) != key:
            raise InputError(f"{original[name]!r} and {key!r} name the same column. Rename one of them.")
    prompts = tuple(original[name] for name in wanted if name in original)
    if not prompts:
        raise InputError(missing_prompt(prompt_column, keys))
    id_key = next((original[name] for name in ID_COLUMNS if name in original), None)
    images = tuple(key for key in keys if column_key(key) in _IMAGE_COLUMNS)
    return _Layout(prompts, id_key, images, names)


def _task(task_id: str, row: dict[str, Any], layout: _Layout) -> Task:
    if nests_too_deep(row):
        raise InputError(f"{TOO_DEEP}. Flatten that row.")
    for prompt_key in layout.prompts:
        if row[prompt_key]:
            break
    for key in layout.images:
        if row[key] and (_is_picture(row[key]) or "<image>" in str(row[prompt_key])):
            raise InputError(image_refusal(f"column {key!r}"))
    columns = {name: row[key] for key, name in layout.names.items() if key != prompt_key}
    return Task(task_id, _messages(row[prompt_key], prompt_key), columns)


def _is_picture(value: Any) -> bool:
    """A column called `image` may also hold ordinary text, such as the name of a container's image."""
    if isinstance(value, str):
        return bool(_PICTURE.search(value))
    if isinstance(value, dict):
        return any(_is_picture(item) for item in value.values() if item)
    if isinstance(value, list):  # one of numbers holds pixels
        return any(isinstance(item, int | float) or _is_picture(item) for item in value if item is not None)
    return not isinstance(value, int | float)


def _task_id(value: Any) -> str | None:
    if value is None:
        return None
    # Data frames turn a column of whole numbers into floats.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        raise InputError(f"the id is {value!r:.60}. Make it text or a number, or rename the column.")
    return str(value).strip() or None


def _messages(prompt: Any, column: str) -> list[Message]:
    if isinstance(prompt, str) and prompt and not prompt.isspace():
        if not _SERIALISED_MESSAGES.match(prompt):
            return [{"role": "user", "content": prompt}]
        prompt = _parse_messages(prompt, column)
        if nests_too_deep(prompt):
            raise InputError(f"in {column!r}, {TOO_DEEP}. Flatten it.")
    if prompt is None or prompt == [] or isinstance(prompt, str):
        raise InputError(f"{column!r} is empty. Write a prompt or remove the row.")
    if not isinstance(prompt, list):
        raise InputError(f"{column!r} is {prompt!r:.60}. Make it text or a list of chat messages.")
    messages = [_message(message) for message in prompt]
    if messages[-1]["role"] == "assistant":
        raise InputError(
            f"{column!r} ends with an assistant message, which would show the model its answer. "
            "Move that message to another column."
        )
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"every message in {column!r} is empty. Write a prompt or remove the row.")
    return messages


def _parse_messages(text: str, column: str) -> Any:
    """Messages inside one table cell: JSON, or the Python literal that pandas writes."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"in {column!r}, {TOO_DEEP}. Flatten it.") from None
    except ValueError as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # all that it is documented to raise
            reason = getattr(error, "msg", error)
            raise InputError(
                f"{column!r} starts like a list of messages but is not valid JSON ({reason}). Correct it."
            ) from None


def _message(raw: Any) -> Message:
    # Arrow gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    fields = raw if isinstance(raw, dict) else {}
    message = {key: value for key, value in fields.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise InputError(f"{raw!r:.80} is not a chat message. Give it a 'role' and a 'content', both text.")
    if message.get("images") or message.get("image"):
        raise InputError(image_refusal("a message with an image"))
    message["role"] = message["role"].strip().lower()
    if message["role"] not in _ROLES:
        raise InputError(f"a chat template may drop the role {message['role']!r}. Use one of: {', '.join(_ROLES)}.")
    # The templates of text models expect a string, and would print a list of parts as it is.
    message["content"] = content if isinstance(content, str) else "".join(map(_part_text, content))
    return message


def _part_text(part: Any) -> str:
    fields = part if isinstance(part, dict) else {}
    if "image" in str(fields.get("type")) or fields.get("image") or fields.get("image_url"):
        raise InputError(image_refusal(f"a content part of type {fields.get('type') or 'image'!r}"))
    if not isinstance(fields.get("text"), str):
        raise InputError(f"the content part {part!r:.80} is not text. Only text input is supported.")
    return fields["text"]
