"""Checks single values, such as sizes and dtypes, as people write them in files and options."""

import difflib
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from gemmtune.core.dtypes import InputDtype
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE

T = TypeVar("T")

MAX_DEPTH = 32  # of lists and mappings in a document

DTYPES: dict[str, InputDtype] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60
_SHORT.maxlevel = 2
_NUMERAL = re.compile(r"\s*([+-]?(?:[0-9]{1,19}|[1-9][0-9]{0,2}(?:[,_][0-9]{3}){1,6}))(\.00?)?\s*")


def shown(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    return _SHORT.repr(value)


def folded(word: object) -> str:
    """A key or a choice in lower snake case, in which spellings are compared."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(word)).strip().lower())


def suggestion(word: str, choices: Collection[str]) -> str:
    """What to tell a user whose `word` is none of the `choices`: the nearest one, or all."""
    close = difflib.get_close_matches(word[:60].lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def choice(value: object, name: str, choices: Mapping[str, T]) -> T:
    """What `value` stands for, in any letter case and with or without torch's prefix."""
    word = folded(value).removeprefix("torch.").removeprefix("_")
    if word not in choices:
        raise InputError(f"{name} is {shown(value)}: {suggestion(word, choices)}")
    return choices[word]


def input_dtype(value: object) -> InputDtype:
    """The dtype that `value` names, in any of its usual spellings."""
    if folded(value).removeprefix("torch.") not in DTYPES:
        raise InputError(f"dtype is {shown(value)}: use bfloat16, float16 or float32")
    return choice(value, "dtype", DTYPES)


def is_numeral(text: str) -> bool:
    return _NUMERAL.fullmatch(text) is not None


def whole(value: object, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
    """An integer, which may be written as `4096`, `4096.0`, `"4096"` or `"4,096"`."""
    number = value
    if isinstance(value, str) and (numeral := _NUMERAL.fullmatch(value)):
        number = int(numeral[1].replace(",", ""))
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number <= most:
        raise InputError(f"{name} is {shown(value)}: give a whole number from {least} to {most}")
    return number


def listed(text: str, name: str) -> list[str]:
    """The items of `4,12`, `4;12`, `4 12`, `[4, 12]` or a pasted column of numbers."""
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "")
    text = text.strip().strip("[]()").lstrip().rstrip(",; \t\r\n")
    if grouped := re.search(r"(?<![0-9])[0-9]{1,3}[, ]0[0-9]{2}(?![0-9])", text):
        raise InputError(
            f"{name} has {grouped[0]!r}, which would be read as two numbers: leave out thousands "
            "separators"
        )
    return [item.strip("\"'") for item in re.split(r"\s*[,;]\s*|\s+", text)] if text else []


def with_folded_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of `mapping` with its keys folded and its nulls dropped."""
    return unique_keys((folded(key), value) for key, value in mapping.items() if value is not None)


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dictionary of the pairs. A key that has two different values is refused."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if (first := result.setdefault(key, value)) is not value and first != value:
            raise InputError(f"the key {shown(key)} is given twice: keep one")
    return result
