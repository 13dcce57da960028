"""Users' files as text, and as plain JSON data whether written in JSON, YAML or TOML."""

import codecs
import contextlib
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gemmtune.core.errors import InputError, first_line
from gemmtune.workloads.fields import MAX_DEPTH, unique_keys

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# An unclosed string or comment matches to the end, so that no text is scanned twice.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])", re.DOTALL)
_TOML_LINE = re.compile(r"^ *(\[\[|[\w.\"-]+ *=)", re.MULTILINE)
_LONG_DOTTED_KEY = re.compile(rf"^(?:[^.=#\n]*+\.){{{MAX_DEPTH}}}", re.MULTILINE)


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Start the message of any `InputError` with the file or problem that it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def read_text(path: Path, most_bytes: int) -> str:
    """The file's text, with `\\n` for line ends, in whichever encoding it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{reason}: give the path of a readable file") from None
    if len(data) > most_bytes:
        raise InputError(f"it is over the limit of {most_bytes >> 20} MiB: give a smaller one")
    text = _decode(data).replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text:
        raise InputError("the file is not text: save it as JSON, YAML, TOML or CSV")
    if not text.strip():
        raise InputError("the file is empty: check that it was saved")
    if text.startswith("version https://git-lfs"):
        raise InputError("the file is a Git LFS pointer: fetch it with `git lfs pull`")
    text = re.sub(r"\r(\r?\n)?", "\n", text).replace("\xa0", " ")
    return re.sub(r"(?m)^```\w*$", "", text)  # the fence of a Markdown block, copied with it


def parse_document(text: str, suffix: str) -> Any:
    """Dictionaries with string keys, lists, strings, finite numbers, booleans and nulls."""
    name, parse = _format(text, suffix.lower())
    try:
        return _plain(parse(text), 0)
    except RecursionError:
        raise _too_deep() from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not valid {name} ({first_line(error, 160)}): correct it") from None


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # Keys and numbers are ASCII in every code page, so a wrong guess can only garble a name.
        return data.decode("cp1252", errors="replace")


def _format(text: str, suffix: str) -> tuple[str, Callable[[str], Any]]:
    if suffix not in (".json", ".yaml", ".yml", ".toml"):
        is_json = re.match(r"\s*(\{|/[/*]|\[(?!\[?\s*[A-Za-z]))", text)
        suffix = ".json" if is_json else ".toml" if _TOML_LINE.search(text) else ".yaml"
    if suffix == ".json":
        return "JSON", _parse_json
    if suffix == ".toml":
        return "TOML", _parse_toml
    from gemmtune.workloads.yaml_text import parse_yaml

    return "YAML", parse_yaml


def _parse_json(text: str) -> Any:
    """JSON, with the comments and last commas that editors allow. Several values make a list."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    values, end, word = [], 0, re.compile(r"\S")
    while start := word.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _parse_toml(text: str) -> Any:
    # tomllib takes time and memory quadratic in the parts of a dotted key.
    if _LONG_DOTTED_KEY.search(text):
        raise _too_deep()
    return tomllib.loads(text)


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, int) and value.bit_length() > 128:
        raise InputError("a number has more than 128 bits: check the file's sizes")
    if value is None or isinstance(value, int | str):
        return value
    # Dates and infinities, which some configs hold, cannot be sent to the daemon as they are.
    return value if isinstance(value, float) and math.isfinite(value) else str(value)


def _too_deep() -> InputError:
    return InputError(f"the file nests more than {MAX_DEPTH} levels deep: flatten it")
