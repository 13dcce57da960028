"""Recorded tokens per expert, from JSON in whichever shape a script dumped them."""

import re
from collections.abc import Iterator
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.workloads import tables
from gemmtune.workloads.fields import MAX_DEPTH, folded, shown

_EXPERT_KEY = re.compile(r"(?:e|experts?)?_?(\d{1,9})")


def records_in(data: Any) -> list[list[float]]:
    """Every list of counts in `data`, however it is nested, or the records of a list of rows."""
    records, counts = [], 0
    for record in _walk(data, 0):
        records.append(record)
        counts += len(record)
        tables.check_counts(counts)
    if not records:
        raise InputError("there are no counts: give the tokens of each expert, like [12, 0, 7, 5]")
    return records


def _walk(data: Any, depth: int) -> Iterator[list[float]]:
    if depth > MAX_DEPTH:
        raise InputError(f"the counts nest more than {MAX_DEPTH} levels deep: flatten them")
    if isinstance(data, dict):
        yield from _in_mapping({folded(key): value for key, value in data.items()}, depth)
    elif not isinstance(data, list) or not data:
        return
    elif not any(map(_is_nested, data)):
        tables.check_counts(len(data))
        yield [_count(value) for value in data]
    elif all(map(_is_row, data)):
        header = list(dict.fromkeys(key for row in data for key in row))
        tables.check_counts(len(header) * len(data))
        yield from _in_table(header, [[row.get(key) for key in header] for row in data])
    else:
        for item in data:
            if item is not None and not _is_nested(item):
                raise InputError(f"{shown(item)} stands among lists of counts: put it in one")
            yield from _walk(item, depth + 1)


def _in_mapping(data: dict[str, Any], depth: int) -> Iterator[list[float]]:
    nested = {key: value for key, value in data.items() if _is_nested(value)}
    if not nested:
        if by_expert := _by_expert(data):
            yield from tables.filled([by_expert])
        return
    columns = {key: v for key, v in nested.items() if isinstance(v, list) and _is_flat(v)}
    if any(map(tables.EXPERT.fullmatch, columns)) and any(map(tables.COUNT.search, columns)):
        if len({len(column) for column in columns.values()}) > 1:
            raise InputError(f"the lists {shown(list(columns))} differ in length: make them match")
        yield from _in_table(list(columns), list(zip(*columns.values(), strict=True)))
        return
    # Beside a key that names the counts, other lists are notes, such as the layers recorded.
    for key in [key for key in nested if tables.COUNT.search(key)] or nested:
        yield from _walk(nested[key], depth + 1)


def _by_expert(data: dict[str, Any]) -> dict[int, float]:
    matches = ((_EXPERT_KEY.fullmatch(key), value) for key, value in data.items())
    return {int(match[1]): _count(value) for match, value in matches if match}


def _in_table(header: list[Any], rows: list[Any]) -> list[list[float]]:
    cells = [
        tables.Row(f"row {number}", ["" if cell is None else str(cell).strip() for cell in row])
        for number, row in enumerate(rows, 1)
    ]
    return tables.table_records([str(name) for name in header], cells, decimal_mark=".")


def _is_nested(value: object) -> bool:
    return isinstance(value, list | dict)


def _is_flat(values: Any) -> bool:
    return not any(map(_is_nested, values))


def _is_row(item: object) -> bool:
    """Whether `item` is one line of a table, rather than a record by expert number."""
    if not isinstance(item, dict) or not item or not _is_flat(item.values()):
        return False
    return not any(_EXPERT_KEY.fullmatch(folded(key)) for key in item)


def _count(value: object) -> float:
    number = tables.number(value.strip(), ".") if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InputError(f"a count is {shown(value)}: give a number, 0 if the expert had no tokens")
    return number
