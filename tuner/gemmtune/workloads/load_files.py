"""Reads recorded loads from tables, documents and dumps. A record has a count for each expert.

The names of columns and keys say what the numbers are. Where they do not, the file is refused.
"""

import csv
import functools
import io
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_GROUPS
from gemmtune.workloads import files, load_dumps
from gemmtune.workloads.fields import MAX_DEPTH, shown
from gemmtune.workloads.load_dumps import Block
from gemmtune.workloads.options import checked_records

MAX_LOAD_BYTES = 8 << 20
MAX_COUNTS = 1 << 19

_SAME_SHARES = 0.005  # the most by which two loads differ, in all, if only by rounding
_ID = "(_?(id|idx|index|indices|no|num|number|name))?s?"
_RECORD = "(moe_|global_)?(layer|step|batch|iter|iteration|epoch|domain|dataset|sample|run)"
_EXPERT = f"((local|global|selected|routed|chosen|top_?k)_)?(expert|group){_ID}"
# What a column or a key holds, by the first pattern that matches all of its name.
_ROLES = {
    "expert": f"{_EXPERT}|top_?k_(ids|idx|indices)",
    "record": _RECORD + _ID,
    "token": "token(_?(id|idx|index|pos|position)s?)?|pos(ition)?s?",
    "label": f"(ep_)?(rank|gpu|device){_ID}|id|index|unnamed_0|time(stamp)?|",
    "total": "(grand_|sub_?)?(total|sum|mean|average|avg|max|min|std)s?",
    "other": "(.*_)?(weight|score|prob|logit|drop|map|ids(_|$)|time|latency|offs|cumsum).*",
    "share": ".*(share|percent|pct|frac|ratio).*",
    "count": "n|.*(count|load|token|rows|sizes|freq|hits).*",
}
_NUMBERED = re.compile(r"(\D*?)_?(\d{1,9})(\D*)")
_EXPERT_STEM = re.compile(rf"|e|exp|v|col(umn)?|top_?k?|{_EXPERT}|{_ROLES['count']}")
_NUMERAL = re.compile(r"[+-]?(?=[.,]?\d)(\d*|\d{1,3}([.,' _]\d{2,3})+)([.,]\d*)?([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}([.,' _])(\d{2,3}\1)*\d{3}")
_STARTS_JSON = re.compile(r"(?:\s|//.*+)*+[\[{]")
_OTHER_MARK = {".": ",", ",": "."}
_NO_VALUE = re.compile(r"|nan|-?inf(inity)?|n/a|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_ASCII = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}  # from full-width forms
_ASCII |= {0x202F: " ", 0x2009: " ", 0x2019: "'", 0x200B: ""}
_FORMS = "name the columns like layer,expert,tokens or layer,e0,e1 or token_id,layer,expert_id"


class _Row(NamedTuple):
    """A table's stripped cells, and where they are in the file."""

    place: str
    cells: list[str]


def read_load_file(path: str | os.PathLike[str]) -> list[list[float]]:
    """The records of a load file, as `PlanOptions.loads` takes them."""
    path = Path(path)
    with files.naming(path):
        role = "expert" if re.search("(expert|top_?k)_ids", _name(path.stem)) else ""
        if (suffix := path.suffix.lower()) in load_dumps.DUMP_SUFFIXES:
            blocks = list(_walk(load_dumps.read_dump(path), role or _role(path.stem), 0))
            records = load_dumps.sampled_records(blocks, MAX_COUNTS)
        else:
            text = files.read_text(path, MAX_LOAD_BYTES)
            # A count may have labels beside it, so this refuses only what is far too large.
            _check_counts(max(map(text.count, ",;\t|")) // 4)
            if suffix in files.DOCUMENT_SUFFIXES or _STARTS_JSON.match(text):
                document = files.parse_document(text, suffix)
                if blocks := list(load_dumps.completion_blocks(document)):
                    records = load_dumps.sampled_records(blocks, MAX_COUNTS)
                else:
                    records = records_in(document, role)
            else:
                records = _csv(text, role)
        checked_records(records)
    return records


def records_in(document: Any, role: str = "") -> list[list[float]]:
    """The records in JSON data, however nested. The `role` "expert" says that it holds ids."""
    blocks, counts = [], 0
    for block in _walk(document, role, 0):
        blocks.append(block)
        _check_counts(counts := counts + block.counts.size)
    if not blocks:
        raise InputError("there are no counts: give the tokens of each expert, like [12, 0, 7, 5]")
    return [record for array in load_dumps.padded(blocks) for record in array.tolist()]


def _walk(data: Any, role: str, depth: int) -> Iterator[Block]:
    """The counts in `data`, which lies under a key of this `role`."""
    if depth > MAX_DEPTH:
        raise files.too_deep()
    if isinstance(data, dict):
        yield from _mapping(data, role, depth)
    elif not _is_nested(data) or not len(data):
        return
    elif isinstance(data, np.ndarray) or (role == "expert" and not isinstance(data[0], dict)):
        yield load_dumps.array_block(data, role)
    elif _is_flat(data):
        yield Block(np.array(_counts([_row("a list", data)], range(len(data)))))
    elif all(map(_is_row, data := [row for item in data for row in _by_choice(item)])):
        header = list(dict.fromkeys(key for row in data for key in row))
        _check_counts(len(header) * len(data) // 4)
        rows = [_row(f"row {i}", [*map(row.get, header)]) for i, row in enumerate(data, 1)]
        yield _table(header, rows)
    else:
        for item in data:
            if item is not None and not _is_nested(item):
                raise InputError(f"{shown(item)} stands among lists of counts: put it in one")
            yield from _walk(item, role, depth + 1)


def _mapping(data: dict[str, Any], role: str, depth: int) -> Iterator[Block]:
    """The counts in a mapping: by expert number, as columns, or under the keys that hold them."""
    roles = {key: _role(key) for key, value in data.items() if _is_nested(value)}
    columns = {key: data[key] for key in roles if _is_flat(data[key])}
    kinds = {roles[key] for key in columns}
    if not roles:
        if rows := [_row(f"key {k}", [_name(k), v]) for k, v in data.items() if _is_expert_key(k)]:
            yield _table(["expert", "count"], rows)
    elif "expert" in kinds and kinds & {"count", "share", "record", "token"}:
        yield _by_columns(columns)
    elif all(re.fullmatch(r"(e|experts?)_?\d+", _name(key)) for key in roles):
        yield _by_columns({key: data[key] for key in roles})
    elif "columns" in columns and "data" in roles:  # pandas' `orient="split"`
        header = [str(name) for name in columns["columns"]]
        if not len(data["data"]) or any(
            not isinstance(r, list) or len(r) != len(header) for r in data["data"]
        ):
            raise InputError("the data do not fit the columns: give each row a value for each")
        yield _table(header, [_row(f"row {i}", row) for i, row in enumerate(data["data"], 1)])
    else:
        counts = [key for key in roles if roles[key] == "count"]
        named = _of_one_kind(list(filter(_is_ids_key, roles)) or counts)
        unnamed = [key for key in roles if roles[key] not in ("other", "token")]
        notes = [key for key in columns if roles[key] in ("record", "label", "total")]
        if not (keys := named or [key for key in unnamed if key not in notes] or notes):
            raise InputError(f"{shown(list(roles))} are no counts: use a key counts or expert_ids")
        for key in keys:
            yield from _walk(data[key], roles[key] if named else role, depth + 1)


def _by_columns(columns: dict[str, Any]) -> Block:
    """The counts of a table whose columns are lists, or mappings from the rows' labels."""
    cells = [c if isinstance(c, dict) else dict(enumerate(c, 1)) for c in columns.values()]
    if not cells[0] or any(column.keys() != cells[0].keys() for column in cells):
        raise InputError(f"the lists {shown(list(columns))} differ in length: make them match")
    _check_counts(len(cells[0]))
    rows = [_row(f"row {label}", [column[label] for column in cells]) for label in cells[0]]
    return _table(list(columns), rows)


def _by_choice(item: Any) -> list[Any]:
    """A row for each expert of a token such as `{"layer": 0, "topk_ids": [3, 5]}`, or `[item]`."""
    for key, ids in item.items() if isinstance(item, dict) else ():
        if isinstance(ids, list) and _is_ids_key(key) and _is_flat(ids):
            labels = {k: v for k, v in item.items() if not _is_nested(v) and _role(k) == "record"}
            if "count" not in map(_role, item):
                return [labels | {"expert": expert} for expert in ids]
    return [item]


def _is_ids_key(key: str) -> bool:
    """Whether the key holds each token's experts. A bare `experts` may hold the count of each."""
    return _role(key) == "expert" and "_" in _name(key)


def _row(place: str, values: Sequence[Any]) -> _Row:
    return _Row(place, ["" if value is None else str(value).strip() for value in values])


def _is_nested(value: object) -> bool:
    return isinstance(value, list | dict | np.ndarray)


def _is_flat(values: Any) -> bool:
    return not isinstance(values, dict) and not any(map(_is_nested, values))


def _is_expert_key(key: str) -> bool:
    return re.fullmatch(r"(e|experts?)?_?\d{1,9}", _name(key)) is not None


def _is_row(item: object) -> bool:
    """Whether `item` is one row of a table, rather than a record by expert number."""
    if not isinstance(item, dict) or not item or not _is_flat(item.values()):
        return False
    return not any(map(_is_expert_key, item)) or "token" in map(_role, item)


def _csv(text: str, role: str) -> list[list[float]]:
    """The records of a CSV table, less its titles, comments, repeated headers, totals and notes."""
    _check_counts(max(text.count("\n") // 2, len(text.split(maxsplit=5 * MAX_COUNTS)) // 4))
    text = text.translate(_ASCII)
    rows = _csv_rows(text, delimiter := _delimiter(text))
    widths = Counter(len(row.cells) for row in rows if _is_data(row))
    width = max(widths, key=lambda width: (widths[width] * width, width), default=0)
    start = next((i for i in range(len(rows)) if _starts_data(rows, i, width)), len(rows))
    above = [row for row in reversed(rows[:start]) if len(row.cells) >= width or _is_keyed(row)]
    headers = [row for row in above if _known(row) or (width > 1 and not _is_note(row))]
    header = max(headers, key=_known).cells if headers else None
    body = [row for row in rows[start:] if row.cells != header and not _is_note(row)]
    while body and not _is_data(body[-1]) and len(body[-1].cells) == 1:
        body.pop()
    if not body:
        raise InputError("there are no counts: give the tokens of each expert, like 12,0,7,5")
    if header and header[0] == "#" and len(header) > width and delimiter == " ":
        header = header[1:]  # as `numpy.savetxt` writes one
    width = len(header) if header else width
    for row in body:
        if len(row.cells) > width or (not header and len(row.cells) < width):
            raise InputError(
                f"{row.place} has {len(row.cells)} values, but the table has {width} columns: "
                "give every expert a count, 0 if it had no tokens"
            )
        row.cells.extend([""] * (width - len(row.cells)))
    separator = delimiter if delimiter in text else ""
    return list(_table(header or _default_header(body, role), body, separator).counts.tolist())


def _delimiter(text: str) -> str:
    """The separator that finds the most numbers in the first lines. Spaces must win clearly."""
    sample = "\n".join(text[:100_000].split("\n")[:50])

    def numbers(mark: str) -> float:
        found = sum(_is_numeral(cell) for row in _csv_rows(sample, mark) for cell in row.cells)
        return found * (0.6 if mark == " " else 1)

    return max([mark for mark in "\t;|, " if mark in sample or mark == ","], key=numbers)


def _csv_rows(text: str, delimiter: str) -> list[_Row]:
    """The rows that are not empty, without the `="12"` or `'12` that keeps a number as text."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [cell.strip().removeprefix("=").strip("\"'% ") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            rows += [_Row(f"line {reader.line_num}", cells)] if cells else []
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV ({error}): check its quotes") from None
    return rows


def _starts_data(rows: list[_Row], index: int, width: int) -> bool:
    """Whether this row is data, and no header or title such as `Tokens, 4096`."""
    row, following = rows[index], rows[index + 1 : index + 2]
    above = rows[max(index - 1, 0) : index]
    is_under_header = any(_is_keyed(r) or (len(r.cells) >= width and _is_header(r)) for r in above)
    if not _is_data(row) or (following and _is_header(row) and not is_under_header):
        return False
    is_title = following and len(following[0].cells) >= width and not _is_data(following[0])
    return _is_numeral(row.cells[0]) or (len(row.cells) >= width and not is_title)


def _is_header(row: _Row) -> bool:
    """Whether the row is all names, or starts with a label's name, or numbers the experts."""
    numerals = [cell for cell in row.cells if _is_numeral(cell)]
    if not numerals or (row.cells[0] and _role(row.cells[0]) in ("expert", "record", "label")):
        return not _is_note(row)
    if not row.cells[0] and numerals == row.cells[1:] and _counts_up(numerals, False):
        return True  # as pandas heads its columns
    return len(numerals) > 2 and _counts_up(numerals, may_start_at_1=numerals != row.cells)


def _is_keyed(row: _Row) -> bool:
    """Whether the row is surely a header, however wide: all known names, one of them a key."""
    has_key = any(_role(cell) in ("expert", "record") for cell in row.cells)
    return has_key and 1 < _known(row) == len(row.cells) and not _is_data(row)


def _is_note(row: _Row) -> bool:
    """Whether the row is a comment or a total. `#` heads a column, and `#DIV/0!` is an error."""
    first = next(filter(None, row.cells))
    if first.startswith(("#", "//")):
        return first.strip("#") != "" and not _NO_VALUE.fullmatch(first)
    return not first.isdigit() and _role(re.sub(r"(?i)[ _](tokens|count)$", "", first)) == "total"


def _is_data(row: _Row) -> bool:
    return any(map(_is_numeral, row.cells)) and not _is_note(row)


def _known(row: _Row) -> int:
    """How many cells are names of columns. A lone column holds counts, unless it is of experts."""
    if len(row.cells) == 1:
        return int(_role(row.cells[0]) == "expert")
    return sum(bool(_role(cell) or _NUMBERED.fullmatch(cell)) for cell in row.cells if _name(cell))


def _counts_up(cells: list[str], may_start_at_1: bool = True) -> bool:
    start = int(may_start_at_1 and cells[0] == "1")
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _default_header(rows: list[_Row], role: str) -> list[str]:
    """Names for a table that has none. A first column of text, or of 0, 1, 2, ..., is a label."""
    firsts, width = [row.cells[0] for row in rows], len(rows[0].cells)
    is_text = not any(_is_numeral(cell) or _NO_VALUE.fullmatch(cell) for cell in firsts)
    labels = ["index"] * (width > 1 and (is_text or (len(rows) > 2 and _counts_up(firsts))))
    if role == "expert" and width - len(labels) == 1:
        return [*labels, "expert"]
    return labels + [f"{'top' if role else 'count'} {i}" for i in range(width - len(labels))]


def _table(header: Sequence[str], rows: Sequence[_Row], separator: str = ",") -> Block:
    """The counts of a table with a row for each record, for each expert, or for each token."""
    roles: dict[str, list[int]] = defaultdict(list)
    series: dict[str, list[tuple[int, int]]] = defaultdict(list)  # such as e0, e1, by their stem
    for i, cell in enumerate(header):
        roles[role := _role(cell)].append(i)
        if role in ("", "count", "share") and (match := _NUMBERED.fullmatch(_name(cell))):
            series[match[1]].append((int(match[2]), i))
    for i in roles["token"]:
        if _name(header[i]) == "token" and re.fullmatch(r"[2-9]|\d{2,}", rows[0].cells[i]):
            raise InputError(
                "the column token may count or number them: name it tokens or token_id"
            )
    stem = max(series, key=lambda stem: len(series[stem]), default="?")
    numbered, experts = [i for _, i in sorted(series[stem])], roles["expert"]
    unknown = [i for i in roles[""] if any(_is_numeral(row.cells[i]) for row in rows)]
    counts = roles["count"] or roles["share"] or ([] if unknown else roles["total"])
    if not experts and len(numbered) > 1 and _EXPERT_STEM.fullmatch(stem):
        if not roles["token"] and not re.search("top|id", stem):
            return Block(_without_total(rows, np.array(_counts(rows, numbered, separator))))
        experts, counts, unknown = numbered, [], []
    elif re.fullmatch(_RECORD, stem) or (not counts and _EXPERT_STEM.fullmatch(stem)):
        counts, unknown = numbered, []
    _of_one_kind([header[i] for i in counts])
    _of_one_kind([header[i] for i in experts])
    labels = [_labels(header[i], i, rows) for i in roles["record"]]
    keys = [tuple(column[place] for column in labels) for place in range(len(rows))]
    records: dict[object, dict[int, float]] = defaultdict(lambda: defaultdict(int))
    if counts and (experts or not unknown):
        seen: Counter[object] = Counter()
        for key, row, values in zip(keys, rows, _counts(rows, counts, separator), strict=True):
            expert = _expert_number(row, experts[0]) if experts else seen[key]
            seen[key] += 1
            seen[key, expert] += not roles["token"]  # one that comes again starts another record
            for column, value in enumerate(values):
                records[key, seen[key, expert], column][expert] += value
        return _filled(list(records.values()), from_ids=False)
    if experts and (roles["token"] or not unknown):
        for key, row in zip(keys, rows, strict=True):
            for expert in [_expert_number(row, i) for i in experts if row.cells[i] != "-1"]:
                records[key][expert] += 1
        # If no expert comes twice, this may as well be a list of experts that lacks its counts.
        if any(count > 1 for record in records.values() for count in record.values()):
            return _filled(list(records.values()), from_ids=True)
    names = shown([header[i] for i in unknown] or list(header))
    raise InputError(f"the columns {names} are not understood: {_FORMS}")


def _without_total(rows: Sequence[_Row], counts: NDArray[Any]) -> NDArray[Any]:
    """The counts, less a last or first row that has a word for a label and sums up the others."""
    for end in (-1, 0) if len(rows) > 2 else ():
        if re.fullmatch(r"\D+", rows[end].cells[0]):
            others = np.delete(counts, end, axis=0)
            sums = np.array([counts[end], others.sum(axis=0)], dtype=float)
            shares = sums / np.maximum(sums.sum(axis=1, keepdims=True), 1e-300)
            if np.abs(shares[0] - shares[1]).sum() < _SAME_SHARES:  # so that a mean goes too
                return others
    return counts


def _filled(records: Sequence[dict[int, float]], from_ids: bool) -> Block:
    """Records by expert number, with 0 for those left out. Only ids are sure to start at 0."""
    first = int(not from_ids and min(min(record) for record in records) == 1)
    if (last := max(max(record) for record in records)) > MAX_GROUPS:
        raise InputError(f"there is an expert {last}: number them from 0 to {MAX_GROUPS - 1}")
    _check_counts(len(records) * (last + 1 - first))
    counts = [[record.get(i, 0) for i in range(first, last + 1)] for record in records]
    return Block(np.array(counts), from_ids)


def _labels(name: str, column: int, rows: Sequence[_Row]) -> list[str]:
    """The record that each row is of. An empty cell repeats the one above, as merged cells do."""
    labels: list[str] = []
    is_used = any(row.cells[column] for row in rows)
    for row in rows:
        labels.append(label := row.cells[column] or (labels[-1] if labels else ""))
        if is_used and _NO_VALUE.fullmatch(label):
            raise InputError(f"{row.place} has the {name} {shown(label)}: give each row its {name}")
    numerals = set(filter(_is_numeral, set(labels)))
    for row, label in zip(rows, labels, strict=True):
        if label not in numerals and not numerals.isdisjoint(label.split()):
            raise InputError(f"{row.place} has the {name} {shown(label)}: give only its number")
    return labels


def _expert_number(row: _Row, column: int) -> int:
    cell = row.cells[column]
    if found := re.fullmatch(r"(?:[A-Za-z]+[ _#-]*|\+)?(\d{1,9})(?:[.,]00?)?", cell):
        return int(found[1])
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", cell) and float(cell).is_integer():
        return int(float(cell))  # as `numpy.savetxt` writes it
    raise InputError(f"{row.place} has the expert {shown(cell)}: give its number")


def _counts(
    rows: Sequence[_Row], columns: Sequence[int], separator: str = ","
) -> list[list[float]]:
    """The numbers in these columns of a table that has `separator` between its cells."""
    _check_counts(len(rows) * len(columns))
    decimal = _decimal_mark(rows, columns, separator)

    def count(row: _Row, column: int) -> float:
        whole, _, fraction = (cell := row.cells[column]).partition(decimal)
        if _THOUSANDS.fullmatch(whole):
            whole = re.sub(r"\D", "", whole)
        if not _is_numeral(cell) or re.search("^-|[.,' _]", whole + fraction):
            raise InputError(
                f"{row.place}, column {column + 1}, is {shown(cell)}: give a count, 0 if the "
                "expert had no tokens"
            )
        number = float(f"{whole}.{fraction}" if fraction else whole)
        return int(number) if number.is_integer() and number < 2**53 else number

    return [[count(row, column) for column in columns] for row in rows]


def _decimal_mark(rows: Sequence[_Row], columns: Sequence[int], separator: str) -> str:
    """The decimal mark that some cell shows, or else the one that the table as a whole implies."""
    doubtful, place, largest_plain = [], "", 0.0  # `1.200` is doubtful, and `55` is plain
    for row, column in itertools.product(rows, columns):
        if not _is_numeral(cell := row.cells[column]):
            continue
        if not (marks := re.findall("[.,]", cell)):
            largest_plain = max(largest_plain, float(re.sub("[' _]", "", cell)))
        elif not _THOUSANDS.fullmatch(cell):
            return str(marks[-1])
        elif len(marks) > 1:
            return _OTHER_MARK[marks[0]]
        else:
            doubtful.append(cell)
            place = place or f"{row.place}, column {column + 1}, is {shown(cell)}"
    mark = _implied_mark(doubtful, largest_plain, separator) if doubtful else "."
    # Commas between the cells speak for a decimal point, so numbers that speak against it clash.
    if separator == "," and not (mark == "," and largest_plain):
        return "."
    if separator != "," and mark:
        return mark
    raise InputError(f"{place}, a whole number or a decimal: write it like 1200, or like 1.2")


def _implied_mark(doubtful: list[str], largest_plain: float, separator: str) -> str | None:
    """The decimal mark, if numbers like `1.200` have only one reading beside the plain ones."""
    if len(marks := {cell[-4] for cell in doubtful}) > 1:
        return None
    mark = marks.pop()
    if not largest_plain:
        return _OTHER_MARK[mark]  # both readings give the same proportions
    # As thousands, all would be over 1,000 times the plain counts, with no expert in between.
    leaves_gap = min(int(cell[:-4]) for cell in doubtful) >= largest_plain
    # Means over 8 steps end in .125, .250 and so on, as counts seldom all do. And spreadsheets
    # put semicolons between cells where the comma is decimal.
    are_eighths = math.gcd(1000, *(int(cell[-3:]) for cell in doubtful)) == 125
    if are_eighths or (separator, mark) == (";", ","):
        return mark if leaves_gap else None
    # No number format writes both `1.200` and `7` as decimals: it gives `1.2`, or `7.000`.
    is_grouped = any(cell.endswith("0") for cell in doubtful) and largest_plain < 1000
    return _OTHER_MARK[mark] if is_grouped and not leaves_gap else None


def _name(cell: str) -> str:
    """A column's or a key's name in snake case, so that `Expert ID` and `expertId` are one."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z])", "_", cell[:100]).lower().strip("_")


@functools.lru_cache(maxsize=4096)
def _role(cell: str) -> str:
    """What a column or a key of this name holds, or nothing if the name is not understood."""
    name = _name(cell)
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), "")


def _is_numeral(cell: str) -> bool:
    return len(cell) < 50 and _NUMERAL.fullmatch(cell) is not None


def _of_one_kind(names: list[str]) -> list[str]:
    """The names, unless they differ by more than a number: then only one of them is the load."""
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:
        raise InputError(f"any of {shown(names)} may hold the load: keep one")
    return names


def _check_counts(count: int) -> None:
    if count > MAX_COUNTS:
        raise InputError(f"there are over {MAX_COUNTS} counts: keep fewer steps or layers")
