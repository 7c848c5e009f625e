"""The rows of CSV and TSV files. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tpu_grpo.errors import InputError
from tpu_grpo.tasks.columns import column_key, missing_prompt, prompt_keys
from tpu_grpo.tasks.rows import PlacedRow, Row

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_HEADER_LENGTH = 1 << 20  # of a line, as far as the search reads it
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_FOOTER = re.compile(r"\s*(?:(?:grand |sub)?totals?:?|```)\s*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    prompts: list[str]  # The names that can mean the prompt column.
    width: int  # How many names are not empty.
    padded: bool  # Typed with a space after every delimiter, which is then no part of the values.


def table_rows(lines: Iterator[str], name: str, delimiter: str, prompt_column: str | None) -> Iterator[PlacedRow]:
    """The rows under the header, by lower-case column name. `delimiter` is only the first guess: the header decides."""
    source = f"{name}, line"
    # The default of 128 KiB a cell is less than a long prompt, and the module has no per-reader setting.
    csv.field_size_limit(2**31 - 1)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, source, delimiter, prompt_column)
    body = itertools.chain(head[header.line :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            as_names = [cell.strip().lower() for cell in cells]
            if any(as_names) and as_names != header.names:  # Files joined end to end repeat their header.
                yield source, number, _row(header, cells, f"{source} {number}")
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source} {number}: a quoted cell is not closed properly ({error}). Put double quotes around "
            'the whole cell, and write each quote inside it as "".'
        ) from None


def _find_header(head: list[str], source: str, guess: str, prompt_column: str | None) -> _Header:
    """The first line that names the prompt column. By hand, because `csv.Sniffer` skips no titles above it."""
    for wanted in prompt_keys(prompt_column):
        lines = _split_lines(head, guess, wanted)
        candidates = [line for line in lines if line.prompts]
        if candidates and not _is_data(candidates, lines):
            break
    else:
        widest = max(lines[:5], key=lambda line: line.width, default=_split(1, "", guess, ()))
        raise InputError(f"{source} {widest.line}: {missing_prompt(prompt_column, widest.names)}")
    # A line of one cell may be a title that is just the word "Question".
    header = next((line for line in candidates if line.width > 1), candidates[0])
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise InputError(f"{source} {header.line}: the column {name!r} appears twice. Rename one.")
    return header


def _split_lines(head: list[str], guess: str, wanted: tuple[str, ...]) -> list[_Header]:
    """Each line as a header, under the delimiter that suits it best."""
    declared = _SEP_LINE.fullmatch(head[0])
    delimiters = declared[1] if declared else guess + _DELIMITERS.replace(guess, "")
    lines = []
    for number, line in enumerate(head, start=1):
        if line.strip() and not (declared and number == 1):
            splits = [_split(number, line[:_HEADER_LENGTH], delimiter, wanted) for delimiter in delimiters]
            lines.append(max(splits, key=lambda split: (bool(split.prompts), len(split.names))))
    return lines


def _is_data(candidates: list[_Header], lines: list[_Header]) -> bool:
    """Whether the word "question" is a value, in a table whose real header is further up."""
    first = candidates[0]
    below_a_row = any(line.line == first.line - 1 and line.width == first.width > 1 for line in lines)
    recurs = any(other.names != first.names for other in candidates)
    return below_a_row and (recurs or any(name.isdigit() for name in first.names))


def _split(number: int, line: str, delimiter: str, wanted: tuple[str, ...]) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip().lower() for cell in cells]
    prompts = [name for name in names if column_key(name) in wanted]
    inner_delimiters = line.rstrip(_DELIMITERS + " \n").count(delimiter)
    padded = line.count(delimiter + " ") >= max(1, inner_delimiters)
    return _Header(number, delimiter, names, prompts, len(names) - names.count(""), padded)


def _row(header: _Header, cells: list[str], where: str) -> Row:
    pairs = list(itertools.zip_longest(header.names, cells))
    missing = any(name and cell is None for name, cell in pairs)
    # An unnamed first column is a data frame's index; any other is a cell that slipped.
    extra = any(not name and cell and not cell.isspace() for name, cell in pairs[1:])
    if missing or extra:
        raise InputError(
            f"{where}: the row's {len(cells)} cell(s) do not match the {header.width} named column(s) on "
            f"line {header.line}. Give each column one cell, put double quotes around a cell that contains "
            f"{header.delimiter!r} or a line break, and remove notes and totals."
        )
    if header.names[0] in header.prompts and _FOOTER.fullmatch(cells[0]):
        raise InputError(f"{where}: {cells[0]!r} looks like a footer, not a prompt. Remove the row.")
    return {name: cell.strip() if header.padded else cell for name, cell in pairs if name}
