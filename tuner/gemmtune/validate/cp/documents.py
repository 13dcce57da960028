"""Document lengths, and the rule for splitting their sequence over ranks."""

import operator
from collections.abc import Iterable
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.workloads.fields import whole


def checked_lengths(lengths: Iterable[Any], world: int, most_tokens: int) -> tuple[int, ...]:
    """Return the lengths as integers. Raises `InputError` unless `world` ranks can share them."""
    checked = tuple(
        whole(_plain(length), f"the length of document {number}", most=most_tokens)
        for number, length in enumerate(lengths, 1)
    )
    tokens = sum(checked)
    if not checked:
        raise InputError("there are no documents: give their lengths, such as 4,12")
    if tokens > most_tokens:
        raise InputError(f"the documents have {tokens} tokens: give at most {most_tokens}")
    if tokens % world:
        raise InputError(
            f"a sequence of {tokens} tokens cannot be split evenly over {world} ranks: add a "
            f"padding document of length {-tokens % world}"
        )
    return checked


def _plain(length: Any) -> Any:
    """Turn a NumPy or torch integer into Python's, and leave anything else."""
    try:
        return length if isinstance(length, bool) else operator.index(length)
    except TypeError:
        return length
