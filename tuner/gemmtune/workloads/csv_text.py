"""Finds the table in a CSV file, as scripts and spreadsheets save it."""

import csv
import io
import re
from collections import Counter

from gemmtune.core.errors import InputError
from gemmtune.workloads.tables import (
    EXPERT,
    LABEL,
    SUMMARY,
    Row,
    check_counts,
    column_name,
    is_numeral,
    table_records,
)

_SAMPLE_LINES = 50
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def csv_records(text: str) -> list[list[float]]:
    """The records, without titles, comments, repeated headers, totals and notes at the end."""
    rows = _rows(text.translate(_FULL_WIDTH))
    numeric = [row for row in rows if _has_number(row) and not _is_comment(row)]
    if not numeric:
        raise InputError("there are no counts: give the tokens of each expert, like 12,0,7,5")
    widths = Counter(len(row.cells) for row in numeric)
    width = max(widths, key=lambda width: (widths[width] * width, width))
    start = next((i for i in range(len(rows)) if _starts_data(rows, i, width)), None)
    if start is None:
        raise InputError("there is only a header: give the tokens of each expert under it")
    header = _header(rows[:start], width)
    body = [row for row in rows[start:] if row.cells != header]
    body = [row for row in body if not _is_comment(row) and not _is_summary(row)]
    while body and not _has_number(body[-1]) and len(body[-1].cells) == 1:
        body.pop()
    if not body:
        raise InputError("there are only totals: give the tokens of each expert")
    width = len(header) if header else width
    check_counts(width * len(body))
    for row in body:
        if len(row.cells) > width or (not header and len(row.cells) < width):
            raise InputError(
                f"{row.place} has {len(row.cells)} values, but the table has {width} columns: "
                "give every expert a count, 0 if it had no tokens"
            )
        row.cells.extend([""] * (width - len(row.cells)))
    return table_records(header, body)


def _header(above: list[Row], width: int) -> list[str] | None:
    """The nearest row that names known columns, or else the one with the most numbered names."""
    wide = [row for row in reversed(above) if len(row.cells) >= width]
    known = next((row.cells for row in wide if any(map(_is_known, row.cells))), None)
    if width == 1:
        return known  # otherwise a lone column holds the counts, whatever it is called
    plain = [row.cells for row in wide if not _is_comment(row)]
    return known or max(plain, key=lambda cells: sum(c[-1:].isdigit() for c in cells), default=None)


def _rows(text: str) -> list[Row]:
    delimiter = _delimiter(text)
    check_counts(max(text.count(delimiter.strip(" ") or "\n"), text.count("\n")) // 2)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [_bare(cell) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(f"line {reader.line_num}", cells))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV ({error}): check its quotes") from None
    return rows


def _bare(cell: str) -> str:
    """Without the `="12"` or `'12` that makes a spreadsheet keep a number as text."""
    return cell.strip().removeprefix("=").strip("\"'\u200b")


def _delimiter(text: str) -> str:
    lines = [line for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if line.strip()]
    if lines and (stated := re.match(r'"?sep=([,;|\t])', lines[0], re.IGNORECASE)):
        return stated[1]
    lines = [re.sub(r'"[^"]*"', "0", line[:10_000]) for line in lines]
    # Titles may hold any mark, so only those beside a number count. A comma may be part of one.
    for mark in "\t;|,":
        if any(len(cells) > 1 and _mostly_numbers(cells) for cells in _split(lines, mark)):
            return mark
    quoted = any('"' in line for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    return "," if quoted else " "


def _split(lines: list[str], mark: str) -> list[list[str]]:
    return [[_bare(cell) for cell in line.strip().split(mark)] for line in lines]


def _mostly_numbers(cells: list[str]) -> bool:
    return 4 * sum(map(is_numeral, cells)) >= len(list(filter(None, cells))) > 0


def _starts_data(rows: list[Row], index: int, width: int) -> bool:
    row, following = rows[index], rows[index + 1 : index + 2]
    if not _has_number(row) or _is_comment(row):
        return False
    if following and _is_header(row) and not (index and _is_header(rows[index - 1], width)):
        return False
    if is_numeral(row.cells[0]):
        return True
    # Otherwise it is a labelled record, or a title such as `Tokens, 4096`.
    is_title = following and len(following[0].cells) >= width and not _has_number(following[0])
    return len(row.cells) >= width and not is_title


def _is_header(row: Row, width: int = 0) -> bool:
    """Whether it is all names, or names a label column, or numbers the experts."""
    if len(row.cells) < width or _is_comment(row):
        return False
    numerals = [cell for cell in row.cells if is_numeral(cell)]
    if not numerals or _is_known(row.cells[0]):
        return True
    starts = (0,) if len(numerals) == len(row.cells) else (0, 1)
    runs = [[str(i) for i in range(start, start + len(numerals))] for start in starts]
    return len(numerals) > 2 and numerals in runs


def _is_known(cell: str) -> bool:
    name = column_name(cell)
    return bool(EXPERT.fullmatch(name) or LABEL.fullmatch(name))


def _has_number(row: Row) -> bool:
    return any(map(is_numeral, row.cells))


def _is_comment(row: Row) -> bool:
    """A lone `#` heads a column, and `#DIV/0!` is a spreadsheet's error."""
    first = row.cells[0]
    return first.startswith(("#", "//")) and not re.fullmatch(r"#+|#N/A|#[A-Z/0]+[!?]", first)


def _is_summary(row: Row) -> bool:
    first = next(filter(None, row.cells))
    return not first.isdigit() and SUMMARY.fullmatch(column_name(first)) is not None
