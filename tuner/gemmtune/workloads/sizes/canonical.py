"""One numbering of a program's variables, whatever its symbols were called."""

from collections.abc import Iterator
from typing import Any

from gemmtune.workloads.sizes.program import Linear, Program, Rows

_MAX_ROUNDS = 16


def canonical(program: Program, symbols: int) -> tuple[Program, list[int]]:
    """The program renumbered by structure alone, and each variable's new number.

    Variables are told apart by the rows that they occur in, then by their neighbours in those rows,
    and so on. The ones that stay alike keep their order.
    """
    colours = [int(variable >= symbols) for variable in range(program.width)]
    for _ in range(_MAX_ROUNDS):
        before, colours = colours, _refined(program, colours)
        if len(set(colours)) == len(set(before)):
            break
    numbers = _ranks([(colour, variable) for variable, colour in enumerate(colours)])
    choices = {tuple(sorted(_renamed(rows, numbers) for rows in c)) for c in program.choices}
    return Program(program.width, _renamed(program.rows, numbers), tuple(sorted(choices))), numbers


def _refined(program: Program, colours: list[int]) -> list[int]:
    """One round of colour refinement: variables stay alike only if their rows are alike."""
    rows, shapes = zip(*_shaped_rows(program, colours), strict=True)
    seen: list[list[tuple[int, int]]] = [[] for _ in colours]
    for row, shape in zip(rows, _ranks(list(shapes)), strict=True):
        for variable, coefficient in row.terms:
            seen[variable].append((shape, coefficient))
    return _ranks([(colour, *sorted(uses)) for colour, uses in zip(colours, seen, strict=True)])


def _shaped_rows(program: Program, colours: list[int]) -> Iterator[tuple[Linear, Any]]:
    for row in set(program.rows):
        yield row, (_renamed((row,), colours), ())
    for choice in set(program.choices):
        context = tuple(sorted(_renamed(rows, colours) for rows in choice))
        for rows in choice:
            yield from ((row, (_renamed((row,), colours), context)) for row in rows)


def _renamed(rows: Rows, numbers: list[int]) -> Rows:
    renamed = (
        Linear(tuple(sorted((numbers[variable], c) for variable, c in row.terms)), row.constant)
        for row in rows
    )
    return tuple(sorted(set(renamed)))


def _ranks(keys: list[Any]) -> list[int]:
    rank = {key: position for position, key in enumerate(sorted(set(keys)))}
    return [rank[key] for key in keys]
