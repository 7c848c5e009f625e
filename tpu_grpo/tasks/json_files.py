"""The rows of JSON and JSON Lines files. The content decides which it is, since the names get mixed up."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tpu_grpo.config.limits import TOO_DEEP
from tpu_grpo.errors import InputError
from tpu_grpo.tasks.rows import Row

_NOT_SPACE = re.compile(r"\S")
_COMMA = re.compile(r"\s*,")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def json_rows(lines: Iterator[str], name: str) -> Iterator[Row]:
    """Objects, one a line, one after another, or in a list."""
    source = f"{name}, line"
    for number, line in enumerate(lines, start=1):
        text = line.strip()
        if not text:
            continue
        try:
            row = _DECODER.decode(text) if text.startswith("{") else None
        except (ValueError, RecursionError):
            row = None  # The general reader either reads on or reports the fault.
        if row is None:
            yield from _document_rows("".join(itertools.chain([line], lines)), number, source)
        else:
            yield source, number, row


def _document_rows(text: str, number: int, source: str) -> Iterator[Row]:
    """Walk the top level by hand, because neither `json.loads` nor ijson tells on which line a row starts."""
    start = end = 0
    in_list = False
    while True:
        found = _NOT_SPACE.search(text, end)
        if not found:
            break
        number += text.count("\n", start, found.start())
        start = found.start()
        if text[start] == ("]" if in_list else "["):
            in_list = not in_list
            end = start + 1
            continue
        try:
            row, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that lacks its closing brace is noticed only where the next one starts.
            fault = number + text.count("\n", start, min(error.pos, len(text.rstrip())))
            detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if fault != number:
                detail += f" of line {fault}"
            raise InputError(f"{source} {number}: not valid JSON ({detail}). Correct that row.") from None
        except RecursionError:
            raise InputError(f"{source} {number}: {TOO_DEEP}. Flatten that row.") from None
        except ValueError as error:
            raise InputError(f"{source} {number}: {error}. Correct that row.") from None
        if not isinstance(row, dict):
            raise InputError(
                f"{source} {number}: found {row!r:.60} where a row should be. "
                'Write each row as an object, such as {"prompt": "..."}.'
            )
        yield source, number, row
        comma = _COMMA.match(text, end)
        if comma:
            end = comma.end()
    if in_list:
        raise InputError(f"{source} {number}: the list has no closing ']'. Check that the file is complete.")
