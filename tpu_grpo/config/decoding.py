"""The one place where a user's bytes become text, for data files and configs alike."""

import io
import logging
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
    number, warned = 1, False
    for data in _blocks(file):
        text, first_not_utf8 = _decode(data, source, number)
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
    rest, encoding = EncodingDetector.strip_byte_order_mark(start)
    mark, newline = start.removesuffix(rest), "\n".encode(encoding or "utf-8")
    while data := rest + file.read(_BLOCK_BYTES):
        yield mark + _up_to_line_end(bytearray(data), file, newline)
        rest = b""


def _up_to_line_end(block: bytearray, file: IO[bytes], newline: bytes) -> bytearray:
    while len(block) % len(newline) or not block.endswith(newline):
        more = file.read(-len(block) % len(newline)) or file.readline()
        if not more:
            break
        block += more
    return block


def _decode(data: bytes, source: str, first_line: int) -> tuple[str, int | None]:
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
        return first_line + within.count("\n", 0, within.find(character))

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
    if dammit.original_encoding == "windows-1252":
        return text, line_of("\ufffd", dammit.markup.decode(expected, "replace"))
    return text, None
