"""The lines of a text file, whatever encoding and line ends it was saved with."""

import logging
import math
import os
import re
from collections.abc import Iterator

import charset_normalizer
import fsspec
from etils import epath

from tpu_grpo.errors import InputError

logger = logging.getLogger(__name__)

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"]
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "Parquet",
    b"\x1f\x8b": "gzip-compressed",
}
# By hand, because charset_normalizer accepts Russian, Mac Roman and damaged UTF-8 as Windows-1252.
_NOT_WESTERN = re.compile(
    "\ufffd"  # a byte that Windows-1252 leaves unassigned
    "|[\xc0-\xff]{4}|[\x80-\U0010ffff]{5}"  # words of another script
    "|[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac"  # UTF-8 mixed in
    "|[a-z][\xc0-\xd6\xd8-\xde\u0152\u0160\u0178\u017d]"  # a capital inside a word: Mac Roman
    "|[a-z][\u201a\u201e\u0192\u2021\u02c6\u2030\xa4\xb3\xb9][a-z]|[a-z]\u201a"  # DOS, Central European
)


def read_lines(path: epath.Path) -> Iterator[str]:
    """Stream the file's lines, each ending in a plain newline, with no byte-order mark."""
    encoding = _detect_encoding(path)
    errors = "replace" if encoding == "cp1252" else "strict"
    number = 0
    try:
        with _open(path, "rt", encoding, errors) as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: found a NUL byte. Save the file as UTF-8 text.")
                if encoding == "cp1252" and _NOT_WESTERN.search(line):
                    raise InputError(
                        f"{path}, line {number}: the file is not UTF-8, and this line does not read as "
                        "Windows-1252 either. Save the file as UTF-8."
                    )
                if not line.endswith("\n"):  # The Windows `copy` command ends a file with Ctrl-Z.
                    line = line.rstrip("\x1a") + "\n"
                yield line.removeprefix("\ufeff")  # Files joined with `cat` have a mark in the middle too.
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].decode(encoding, "replace").count("\n")
        raise InputError(f"{path}, line {number}: not valid {encoding.upper()} text. Save the file as UTF-8.") from None
    if encoding == "cp1252":
        logger.warning("%s is not UTF-8, so it was read as Windows-1252. Check its accented letters.", path)


def _open(path: epath.Path, mode: str, encoding: str | None = None, errors: str | None = None) -> fsspec.core.OpenFile:
    # epath opens text only as UTF-8, and `fsspec.open` gives a meaning to * and :: in a file's name.
    name = str(path) if "://" in str(path) else os.path.abspath(path)
    protocol, _ = fsspec.core.split_protocol(name)
    compression = "gzip" if path.suffix.lower() == ".gz" else None
    return fsspec.core.OpenFile(fsspec.filesystem(protocol), name, mode, compression, encoding, errors)


def _detect_encoding(path: epath.Path) -> str:
    with _open(path, "rb") as file:
        head = file.read(4096)
    for signature, kind in _BINARY_SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{path} is {kind}, not text. Correct its extension, or export it as CSV.")
    for encoding in ("utf-8", *_WIDE_ENCODINGS):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" in head:  # UTF-16 or UTF-32 with no mark, or else a stray NUL.
        while len(head) % 4 or re.search(b"[\xd8-\xdb]", head[-2:]):  # Do not end on half a character.
            head = head[:-1]
        for match in charset_normalizer.from_bytes(head, cp_isolation=_WIDE_ENCODINGS, threshold=math.inf):
            # Read at the wrong width, a text has NULs, or neither an ASCII word nor a second line.
            if "\0" not in str(match) and re.search("[\x01-\x7f]{2}|\n.", str(match)):
                return match.encoding.replace("_", "-")
    # The first byte beyond ASCII decides, because charset_normalizer takes UTF-8 such as "∑∫√" for Windows-1252.
    with _open(path, "rt", "utf-8", "surrogateescape") as file:
        line = next((line for line in file if not line.isascii()), "")
    starts_with_invalid_byte = re.match("[\0-\x7f]*[\udc80-\udcff]", line)
    return "cp1252" if starts_with_invalid_byte else "utf-8"
