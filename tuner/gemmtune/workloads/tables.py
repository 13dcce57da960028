"""Recorded tokens per expert, from a table with a row for each record or for each expert."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_GROUPS
from gemmtune.workloads.fields import shown

MAX_COUNTS = 1 << 19

_ID = r"(_?(id|idx|index|no|num|number|name))?s?"
_RECORD = "layer|step|batch|iter|iteration|epoch|domain|dataset|sample|run"
EXPERT = re.compile(rf"(local_|global_)?(expert|group){_ID}")
COUNT = re.compile(r"count|load|token(?!_?id)|rows|sizes|freq|hits")
RECORD = re.compile(rf"(moe_|global_)?({_RECORD}){_ID}")
LABEL = re.compile(
    rf"{RECORD.pattern}|(ep_)?(rank|gpu|device){_ID}|id|index|unnamed_0|time(stamp)?"
)
SUMMARY = re.compile(r"(grand_|sub_?)?(total|sum|mean|average|avg|max|min|std)s?(_tokens|_count)?")
_NO_VALUE = re.compile(r"|nan|-?inf(inity)?|n/a|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_SHARE = re.compile(r"share|percent|pct|frac|ratio")
_NUMERAL = re.compile(r"[+-]?[.,]?[0-9][0-9.,' _\u2019\u202f\u2009]{0,40}([eE][+-]?[0-9]+)? ?%?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:([., ])[0-9]{3}(?:\1[0-9]{3})*)")


class Row(NamedTuple):
    """Stripped cells, and where to find them in the file."""

    place: str
    cells: list[str]


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell[:100].lower()).strip("_")


def is_numeral(cell: str) -> bool:
    return _NUMERAL.fullmatch(cell) is not None


def number(cell: str, decimal_mark: str) -> float | None:
    """The value of a cell, or `None` if it has none. Any other mark must separate thousands."""
    if not is_numeral(cell):
        return None
    if cell.isdigit():
        return int(cell)
    whole, fraction = re.sub(r"['_\u2019\u202f\u2009]", " ", cell.rstrip("% ")), ""
    if decimal_mark:
        whole, _, fraction = whole.partition(decimal_mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[., ]", "", whole)
    try:
        return float(f"{whole}.{fraction}" if fraction else whole.replace(".", "?"))
    except ValueError:
        return None


def check_counts(count: int) -> None:
    if count > MAX_COUNTS:
        raise InputError(f"there are over {MAX_COUNTS} counts: keep fewer steps or layers")


def table_records(
    header: Sequence[str] | None, rows: Sequence[Row], decimal_mark: str | None = None
) -> list[list[float]]:
    """The records of rows of equal width. With no `decimal_mark`, the cells decide it."""
    names = [column_name(name) for name in header] if header else _guessed_names(rows)
    expert = next((i for i, name in enumerate(names) if EXPERT.fullmatch(name)), None)
    columns = _in_order(names, _count_columns(names, rows, expert))
    if decimal_mark is None:
        decimal_mark = _decimal_mark(row.cells[i] for row in rows for i in columns)
    counts = [[_count(row, i, decimal_mark) for i in columns] for row in rows]
    if expert is None and len(columns) > 1 and not _by_record(names, columns):
        return counts
    # With no expert column, a record's rows are in the order of its experts.
    keys = [i for i, name in enumerate(names) if RECORD.fullmatch(name)]
    records: dict[object, dict[int, float]] = defaultdict(dict)
    seen: Counter[object] = Counter()
    labels = [_labels(names[i], i, rows) for i in keys]
    for place, (row, values) in enumerate(zip(rows, counts, strict=True)):
        key = tuple(column[place] for column in labels)
        index = seen[key] if expert is None else _expert_number(row, expert)
        seen[key] += 1
        seen[key, index] += 1  # an expert that comes again starts another record
        for column, value in enumerate(values):
            records[key, seen[key, index], column][index] = value
    return filled(list(records.values()))


def filled(records: Sequence[dict[int, float]]) -> list[list[float]]:
    """Counts by expert number, which starts at 0 or 1, as lists with 0 for those left out."""
    first = int(min(min(record) for record in records) == 1)
    last = max(max(record) for record in records)
    if last > MAX_GROUPS:
        raise InputError(f"there is an expert {last}: number them from 0 to {MAX_GROUPS - 1}")
    check_counts(len(records) * (last + 1 - first))
    return [[record.get(index, 0) for index in range(first, last + 1)] for record in records]


def _labels(name: str, column: int, rows: Sequence[Row]) -> list[str]:
    """Which record each row is of. An empty cell repeats the one above, as merged cells do."""
    labels: list[str] = []
    is_used = any(row.cells[column] for row in rows)
    for row in rows:
        label = row.cells[column] or (labels[-1] if labels else "")
        if is_used and _NO_VALUE.fullmatch(label):
            raise InputError(f"{row.place} has the {name} {shown(label)}: give each row its {name}")
        labels.append(label)
    return labels


def _guessed_names(rows: Sequence[Row]) -> list[str]:
    """With no header, a first column that counts up numbers the rows."""
    names = [f"column_{i}" for i in range(len(rows[0].cells))]
    firsts = [row.cells[0] for row in rows]
    runs = [[str(i) for i in range(start, start + len(rows))] for start in (0, 1)]
    if len(names) > 1 and len(rows) > 2 and firsts in runs:
        names[0] = "index"
    return names


def _count_columns(names: Sequence[str], rows: Sequence[Row], expert: int | None) -> list[int]:
    columns = [
        i
        for i, name in enumerate(names)
        if i != expert and name and not LABEL.fullmatch(name)
        if any(is_numeral(row.cells[i]) for row in rows)
    ]
    columns = [i for i in columns if not SUMMARY.fullmatch(names[i])] or columns
    columns = [i for i in columns if not _SHARE.search(names[i])] or columns
    counts = [i for i in columns if COUNT.search(names[i])]
    # One such name among numbered experts is the step's total.
    others = [i for i in columns if i not in counts]
    if expert is None and len(counts) == 1 and sum(names[i][-1].isdigit() for i in others) > 1:
        return others
    if not columns:
        raise InputError("no column holds counts: give the tokens of each expert as numbers")
    return counts or columns


def _in_order(names: Sequence[str], columns: list[int]) -> list[int]:
    """Numbered columns by number: a tool that sorts names puts e10 before e2."""
    numbers = {i: re.findall("[0-9]+", names[i]) for i in columns}
    if any(len(found) != 1 for found in numbers.values()):
        return columns
    return sorted(columns, key=lambda i: int(numbers[i][0]))


def _by_record(names: Sequence[str], columns: Sequence[int]) -> bool:
    """Whether the columns are named like `layer 0`, so that the rows are the experts."""
    return all(re.fullmatch(rf"({_RECORD})_?\d+", names[i]) for i in columns)


def _decimal_mark(cells: Iterable[str]) -> str:
    """Counts are whole, so `1.234` and `1,234` are thousands unless another cell disagrees."""
    for cell in cells:
        marks = re.findall("[.,]", cell) if is_numeral(cell) else []
        if marks and not _GROUPED.fullmatch(cell):
            return marks[-1]
    return ""


def _count(row: Row, column: int, decimal_mark: str) -> float:
    value = number(row.cells[column], decimal_mark)
    if value is None or value < 0:
        raise InputError(
            f"{row.place}, column {column + 1}, is {shown(row.cells[column])}: give a count, "
            "0 if the expert had no tokens"
        )
    return value


def _expert_number(row: Row, column: int) -> int:
    text = re.sub(r"^[A-Za-z]+[ _#-]*", "", row.cells[column])
    value = number(text, "," if "," in text else ".")
    if value is None or value < 0 or value % 1 != 0:
        raise InputError(f"{row.place} has the expert {shown(row.cells[column])}: give its number")
    return int(value)
