"""The one place where a user's bytes become text, for data files and configs alike."""

import io
import logging
import re
from collections.abc import Iterator
from typing import IO

from bs4.dammit import EncodingDetector, UnicodeDammit

from tpu_grpo.errors import InputError

logger = logging.getLogger(__name__)

# One emoji makes Python store a whole text at four bytes a character, so a large file is decoded in blocks.
_BLOCK_BYTES = 1 << 24
_ENCODINGS = ["utf-8", "windows-1252"]


def text_lines(file: IO[bytes], source: str) -> Iterator[str]:
    """The file's lines, with plain newlines and no byte-order mark. `source` names it in messages."""
    number, warned, is_utf8 = 1, False, False
    for data in _blocks(file):
        text, first_not_utf8 = _decode(data, source, number, is_utf8)
        is_utf8 |= not (warned or first_not_utf8 or text.isascii())
        if first_not_utf8 and not warned:
            warned = True
            logger.warning(
                "%s is not UTF-8 (see line %d), so it was read as Windows-1252. Check its accented letters.",
                source,
                first_not_utf8,
            )
        lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
        del data, text
        for line in lines:
            yield line.removeprefix("\ufeff")  # Files joined with `cat` have a mark in the middle too.
            number += 1


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Pieces of whole lines, each of which starts with the file's byte-order mark, if it has one."""
    start = file.read(4)
    unmarked, encoding = EncodingDetector.strip_byte_order_mark(start)
    mark, waiting = start.removesuffix(unmarked), bytearray(unmarked)
    newline, carriage_return = (each.encode(encoding or "utf-8") for each in "\n\r")

    def take(end: int) -> bytes:
        block = mark + waiting[:end]
        del waiting[:end]  # now, or a file of one line would be held twice while it is parsed
        return block

    while more := file.read(_BLOCK_BYTES):
        waiting += more
        # A carriage return at the very end may yet get its newline.
        end = max(_after_last(newline, waiting, 0), _after_last(carriage_return, waiting, len(newline)))
        if end and len(more) == _BLOCK_BYTES:
            yield take(end)
    if waiting:
        yield take(len(waiting))


def _after_last(character: bytes, data: bytearray, ignored_bytes: int) -> int:
    """The index past its last occurrence, or 0. In UTF-16 its bytes may also be the halves of two others."""
    place = data.rfind(character, 0, len(data) - ignored_bytes)
    while place > 0 and place % len(character):
        place = data.rfind(character, 0, place + len(character) - 1)
    return place + len(character) if place >= 0 else 0


def _decode(data: bytes, source: str, first_line: int, follows_utf8: bool) -> tuple[str, int | None]:
    """The text, and if that is Windows-1252, the first line that is not UTF-8."""
    dammit = UnicodeDammit(data, user_encodings=_ENCODINGS)
    text, mark = dammit.unicode_markup or "", dammit.detector.sniffed_encoding
    expected = mark or "utf-8"
    # Where ours fail, it goes on to an XML declaration, an installed detector and U+FFFD. None of those counts.
    is_ours = dammit.original_encoding in ([mark] if mark else _ENCODINGS)
    readable = not dammit.markup or (is_ours and not dammit.contains_replacement_characters)
    if not readable:
        text = dammit.markup.decode(expected, "replace")

    def line_of(character: str, within: str) -> int:
        return first_line + len(re.findall("\r\n?|\n", within.partition(character)[0]))

    if "\0" in text:
        raise InputError(
            f"{source}, line {line_of('\0', text)}: found a NUL byte, as in UTF-16 or UTF-32 without a byte-order "
            "mark, an Excel workbook or a compressed file. Save the file as UTF-8 text, or correct its extension."
        )
    if not readable:
        encodings = mark.upper() if mark else "UTF-8 or Windows-1252"
        raise InputError(f"{source}, line {line_of('\ufffd', text)}: not valid {encodings} text. Save it as UTF-8.")
    if text.endswith("\x1a"):
        raise InputError(
            f"{source} ends with Ctrl-Z, which the Windows `copy` command adds. Remove it, or use `copy /b`."
        )
    if dammit.original_encoding != "windows-1252":
        return text, None
    as_utf8 = dammit.markup.decode(expected, "replace")
    line = line_of("\ufffd", as_utf8)
    if follows_utf8 or not as_utf8.partition("\ufffd")[0].isascii():  # as Windows-1252, those letters would be garbled
        raise InputError(f"{source}, line {line}: not UTF-8, unlike the text before it. Save it all as UTF-8.")
    return text, line
