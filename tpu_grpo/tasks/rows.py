"""From the rows of any source to tasks: the id, the prompt as chat messages, and the other columns."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tpu_grpo.config.limits import TOO_DEEP, nests_too_deep
from tpu_grpo.errors import InputError
from tpu_grpo.records import Message, Task
from tpu_grpo.system import terminal
from tpu_grpo.tasks.columns import (
    ANSWER,
    CHAT_COLUMNS,
    ID_COLUMNS,
    VERL_ANSWER,
    column_key,
    id_text,
    is_blank,
    missing_prompt,
    prompt_keys,
    value_at,
)
from tpu_grpo.tasks.thinking import leaves_thinking_open

type Row = dict[str, object]
"""One record of the user's data, by column."""

type PlacedRow = tuple[str, int, Row]
"""A row after its source and its position there, such as ("train.csv, line", 7), which errors name."""

ROLES = ("system", "user", "assistant", "tool", "ipython")
"""Those that chat templates know."""
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SERIALISED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")

_IMAGE_COLUMNS = {"image", "images", "image_url", "image_urls", "image_path", "image_paths", "pixel_values"}
_PICTURE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|avif|heic|dcm|npy)(?![\w./:-])"  # a file's name
    r"|^\W*(https?://|data:image/|bytes['\"]:)"  # an address, or a picture of `datasets` in a table's cell
    r"|^[a-z0-9+/]{80}",  # base64
    re.IGNORECASE,
)

_OPEN_ENDING = re.compile(r"(<\w+>|[:=,({\[])\Z")
_FINAL_ANSWER = re.compile(r"\\boxed\{.+\}|</answer>|^#### *\S+\s*\Z", re.MULTILINE)
_ANSWER_NAME = re.compile(r"answer|solution|truth|target|label", re.IGNORECASE)
_HOW_TO_MARK = 'If the model is to continue it, give that message the key "prefix": true.'


@dataclass(frozen=True, slots=True)
class _Layout:
    """What each key of a row is for. It is worked out once for each distinct set of keys."""

    prompts: tuple[str, ...]
    chats: tuple[str, ...]  # those of them that hold messages, to judge by their names
    id: str | None
    images: tuple[str, ...]
    # Every task takes its column names from here, so a million rows share one copy of each.
    names: dict[str, str]


def rows_to_tasks(rows: Iterable[PlacedRow], name: str, prompt_column: str | None) -> list[Task]:
    """One task for each row. An error names the row's place, or else the data's `name`."""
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
    if not tasks:
        raise InputError(f"{name} has no rows. Add at least one row with a prompt.")
    _warn_of_whole_answers(tasks)
    return tasks


def checked_tasks(given: Iterable[Task], source: str) -> list[Task]:
    """Tasks that a program made, with their ids and messages under the rules for a row's."""
    tasks: dict[str, Task] = {}
    for number, task in enumerate(given, start=1):
        try:
            task_id = _task_id(task.id)
            if task_id is None or task_id in tasks:
                raise InputError(f"the id {task.id!r} is empty or was already used. Give each task its own.")
            if not isinstance(task.columns, dict) or not all(isinstance(name, str) for name in task.columns):
                raise InputError(f"the columns are {task.columns!r:.60}. Make them a dict with text for keys.")
            if nests_too_deep([task.messages, task.columns]):
                raise InputError(f"{TOO_DEEP}. Flatten that task.")
            tasks[task_id] = Task(task_id, _messages(task.messages, "messages"), dict(task.columns))
            refuse_whole_answer(tasks[task_id], "messages")
        except InputError as error:
            raise InputError(f"{source} {number}: {error}") from None
    _warn_of_whole_answers(tasks.values())
    return list(tasks.values())


def image_refusal(what: str) -> str:
    """The message for data with images. `what` says where they are."""
    return f"image input is not supported ({what}). Only text models can be trained; use text-only data."


def answer_of(task: Task) -> object:
    """The `answer` column, or where that is blank the ground truth of verl's layout, if there is one.

    The latter is looked up and not copied into the task, since stored runs know their data by its columns.
    """
    answer = task.columns.get(ANSWER)
    truth = value_at(task.columns, VERL_ANSWER) if is_blank(answer) else None
    return answer if truth is None else truth


def prefill(task: Task) -> str | None:
    """The start of the reply, if the task's last message is the assistant's."""
    last = task.messages[-1]
    return last["content"] if last["role"] == "assistant" else None


def refuse_whole_answer(task: Task, column: str) -> None:
    """Raises where the last message is the assistant's and seems to be the answer, as in data for supervised tuning."""
    if not _may_be_whole(task):
        return
    text, answers = task.messages[-1]["content"], list(_answers(task))
    shows_one = any(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text) for answer in answers)
    if shows_one or not answers or _FINAL_ANSWER.search(text) or task.messages[-1].get("tool_calls"):
        raise InputError(
            f"{column!r} ends with an assistant message, which would show the model its answer. "
            f"Move that message to another column. {_HOW_TO_MARK}"
        )


def _layout(keys: tuple[str, ...], prompt_column: str | None) -> _Layout:
    present = set(map(column_key, keys))
    wanted = next((rank for rank in prompt_keys(prompt_column) if present.intersection(rank)), ())
    known = {*wanted, *ID_COLUMNS, "name", ANSWER}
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
    chats = tuple(key for key in prompts if prompt_column is None and names[key] in CHAT_COLUMNS)
    return _Layout(prompts, chats, id_key, images, names)


def _task(task_id: str, row: Row, layout: _Layout) -> Task:
    if nests_too_deep(row):
        raise InputError(f"{TOO_DEEP}. Flatten that row.")
    for prompt_key in layout.prompts:
        if row[prompt_key]:
            break
    for key in layout.images:
        if row[key] and (_is_picture(row[key]) or "<image>" in str(row[prompt_key])):
            raise InputError(image_refusal(f"column {key!r}"))
    columns = {name: row[key] for key, name in layout.names.items() if key != prompt_key}
    messages = _messages(row[prompt_key], prompt_key, prompt_key in layout.chats, columns.get("system"))
    task = Task(task_id, messages, columns)
    refuse_whole_answer(task, prompt_key)
    return task


def _is_picture(value: object) -> bool:
    """A column called `image` may also hold ordinary text, such as the name of a container's image."""
    if isinstance(value, str):
        return bool(_PICTURE.search(value))
    if isinstance(value, dict):
        return any(_is_picture(item) for item in value.values() if item)
    if isinstance(value, list):  # one of numbers holds pixels
        return any(isinstance(item, int | float) or _is_picture(item) for item in value if item is not None)
    return not isinstance(value, int | float)


def _task_id(value: object) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"the id is {value!r:.60}. Make it text or a number, or rename the column.")
    return None if value is None else id_text(value) or None


def _messages(prompt: object, column: str, is_chat: bool = False, system: object = None) -> list[Message]:
    """Text is one user message, unless it spells a list of messages, as it must where the column `is_chat`.

    `system` is the row's column of that name, in which ShareGPT's layout may keep the system message.
    """
    if isinstance(prompt, str) and prompt and not prompt.isspace():
        if not (is_chat or _SERIALISED_MESSAGES.match(prompt)):
            return [{"role": "user", "content": prompt}]
        prompt = _parse_messages(prompt, column)
        if nests_too_deep(prompt):
            raise InputError(f"in {column!r}, {TOO_DEEP}. Flatten it.")
    if prompt is None or prompt in ([], ()) or isinstance(prompt, str):
        raise InputError(f"{column!r} is empty. Write a prompt or remove the row.")
    if not isinstance(prompt, list | tuple):
        raise InputError(f"{column!r} is {prompt!r:.60}. Make it text or a list of chat messages.")
    messages = [_message(message) for message in prompt]
    if messages[-1]["role"] == "assistant" and not any(message["content"].strip() for message in messages[:-1]):
        raise InputError(f"{column!r} has no text before its last assistant message. Write a prompt or remove the row.")
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"every message in {column!r} is empty. Write a prompt or remove the row.")
    if _is_sharegpt(prompt[0]) and isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _parse_messages(text: str, column: str) -> object:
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
            expected = "starts like" if text.lstrip().startswith("[") else "should be"
            raise InputError(
                f"{column!r} {expected} a list of messages but is not valid JSON ({reason}). Correct it."
            ) from None


def _is_sharegpt(raw: object) -> bool:
    return isinstance(raw, dict) and raw.get("role") is None and isinstance(raw.get("from"), str) and "value" in raw


def _message(raw: object) -> Message:
    # Arrow gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    fields = raw if isinstance(raw, dict) else {}
    message = {key: value for key, value in fields.items() if value is not None}
    if _is_sharegpt(fields):
        speaker = message.pop("from").strip().lower()
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value", None)} | message
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise InputError(f"{raw!r:.80} is not a chat message. Give it a 'role' and a 'content', both text.")
    if message.get("images") or message.get("image"):
        raise InputError(image_refusal("a message with an image"))
    message["role"] = message["role"].strip().lower()
    if message["role"] not in ROLES:
        raise InputError(f"a chat template may drop the role {message['role']!r}. Use one of: {', '.join(ROLES)}.")
    # The templates of text models expect a string, and would print a list of parts as it is.
    message["content"] = content if isinstance(content, str) else "".join(map(_part_text, content))
    return message


def _part_text(part: object) -> str:
    fields = part if isinstance(part, dict) else {}
    if "image" in str(fields.get("type")) or fields.get("image") or fields.get("image_url"):
        raise InputError(image_refusal(f"a content part of type {fields.get('type') or 'image'!r}"))
    if not isinstance(fields.get("text"), str):
        raise InputError(f"the content part {part!r:.80} is not text. Only text input is supported.")
    return fields["text"]


def _warn_of_whole_answers(tasks: Iterable[Task]) -> None:
    """One warning for the last assistant messages that neither break off nor show the row's answer."""
    doubtful = list(filter(_may_be_whole, tasks))
    if doubtful:
        ending = doubtful[0].messages[-1]["content"][-60:]
        terminal.warn(
            f"{len(doubtful):,} prompts end with an assistant message that may be a whole reply, and the model will "
            f"continue it. The first is task {doubtful[0].id!r}, which ends {ending!r}. If it is an answer, move it to "
            f"another column. {_HOW_TO_MARK}"
        )


def _may_be_whole(task: Task) -> bool:
    text = prefill(task)
    if text is None or task.messages[-1].get("prefix") is True:
        return False
    if task.messages[-1].get("tool_calls"):
        return True
    if leaves_thinking_open(text) or not text.strip():
        return False
    breaks_off = _OPEN_ENDING.search(text.rstrip()) or text.count("```") % 2
    return bool(_FINAL_ANSWER.search(text)) or not breaks_off


def _answers(task: Task) -> Iterator[str]:
    values = [value for name, value in task.columns.items() if _ANSWER_NAME.search(name)]
    for value in [*values, value_at(task.columns, VERL_ANSWER)]:
        for each in value if isinstance(value, list | tuple) else [value]:
            text = "" if each is None else str(each).strip(" \n$")
            if text:
                yield text
