"""Which sizes of a tensor follow the product's rows.

An expert layer has a new row count on every call, so a trace, a launch plan and a repeat each serve
many. All three keep to one rule. A size follows the rows if it equals them, and `sizes_key` leaves
just those sizes out. Since a size may equal the rows by chance, what was checked at one row count
serves others only if its captured tensors pass `fit_any_rows`.
"""

from collections.abc import Iterable

from torch import Tensor

from gemmtune.kernels.epilogue.axes import ROW


def sizes_key(shape: tuple[int, ...], rows: int) -> tuple[int | None, ...]:
    """The sizes, with `None` for those that follow the rows. A 1 broadcasts, and so it stays."""
    if rows > 1 and rows in shape:
        return tuple([None if size == rows else size for size in shape])
    return shape


def fit_any_rows(captures: Iterable[Tensor], rows: int) -> bool:
    """Whether tensors that fit a graph at this row count fit at any other, if their keys are equal.

    Each must follow the rows along its own rows, unless it is broadcast there, and nowhere else.
    """
    for capture in captures:
        sizes = sizes_key(capture.shape, rows)
        following = [axis for axis in range(-len(sizes), 0) if sizes[axis] is None]
        if following != ([ROW] if len(sizes) > 1 and sizes[ROW] != 1 else []):
            return False
    return True
