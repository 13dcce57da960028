"""Reads users' files as text, and JSON, YAML or TOML text as plain JSON data."""

import contextlib
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import charset_normalizer
import yaml

from gemmtune.core.errors import InputError, first_line
from gemmtune.workloads.fields import MAX_DEPTH, shown, unique_keys

MAX_YAML_VALUES = 100_000
DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml", ".toml")

# Keys and numbers are ASCII in every code page, so a wrong one can only garble a label.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_CHARACTERS_PER_YAML_VALUE = 64
# An unclosed string or comment matches to the end, so that the scan takes linear time.
_COMMENT = r"//[^\n]*+|/\*(?>.*?(?:\*/|\Z))"
_STRING_OR_EXTRA = re.compile(
    rf'("(?:[^"\\]|\\.)*+"?)|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[\]}}])', re.DOTALL
)
_LONG_DOTTED_KEY = re.compile(rf"^(?:[^.=#\n]*+\.){{{MAX_DEPTH}}}", re.MULTILINE)
# Other plain scalars stay text. YAML's own rules read `0100` as 64, `1:30` as 90, `no` as false
# and `16.000` as 16.
_YAML_SCALARS = {
    "null": "~|null|",
    "bool": "true|false",
    "merge": "<<",
    "int": "[+-]?(0|[1-9][0-9_]*)",
    "float": r"(?![1-9][0-9]{0,2}\.000$)[+-]?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?",
}


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Start the message of any `InputError` with the file or problem that it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """The content of a file or a pipe. No more than the limit is ever read."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{reason}: give the path of a readable file") from None
    if len(data) > most_bytes:
        raise InputError(f"it is over the limit of {most_bytes >> 20} MiB: give a smaller one")
    if data.startswith(b"version https://git-lfs"):
        raise InputError("the file is a Git LFS pointer: fetch it with `git lfs pull`")
    return data


def read_text(path: Path, most_bytes: int, *, may_be_empty: bool = False) -> str:
    """A file's text in any encoding, with `\\n` for line ends and without a Markdown fence."""
    data = read_bytes(path, most_bytes)
    found = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    ).best()
    text = str(found).replace("\ufeff", "").replace("\xa0", " ").rstrip("\0\x1a")
    if found is None or "\0" in text:
        raise InputError("the file is not text: save it as UTF-8, and a spreadsheet as CSV")
    text = re.sub(r"(?m)^```\w*$", "", re.sub(r"\r(\r?\n)?", "\n", text))
    if not (may_be_empty or text.strip()):
        raise InputError("the file is empty: check that it was saved")
    return text


def parse_document(text: str, suffix: str) -> Any:
    """Parse text into dictionaries with string keys, lists, strings, numbers, booleans and nulls.

    The file's `suffix` gives the format. Under any other name it is JSON or YAML, never TOML.
    """
    if (suffix := suffix.lower()) not in DOCUMENT_SUFFIXES:
        suffix = ".json" if text.lstrip().startswith(("{", "[", "//", "/*")) else ".yaml"
    name = {".json": "JSON", ".toml": "TOML"}.get(suffix, "YAML")
    try:
        documents = {"JSON": _parse_json, "TOML": _parse_toml, "YAML": _parse_yaml}[name](text)
        return _plain(documents[0] if len(documents) == 1 else documents, 0)
    except RecursionError:
        raise too_deep() from None
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f": line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "indent with spaces, not tabs" if re.search(r"(?m)^ *\t", text) else "correct it"
        raise InputError(f"not valid YAML ({error.problem}{line}): {fix}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"not valid {name} ({first_line(error, 160)}): correct it") from None


def too_deep() -> InputError:
    return InputError(f"the file nests more than {MAX_DEPTH} levels deep: flatten it")


def _parse_json(text: str) -> list[Any]:
    """Each value in the text. Comments and trailing commas become spaces, to keep errors' lines."""
    text = _STRING_OR_EXTRA.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    values, end, word = [], 0, re.compile(r"\S")
    while start := word.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    return values


def _parse_toml(text: str) -> list[Any]:
    # tomllib takes time and memory quadratic in the parts of a dotted key.
    if _LONG_DOTTED_KEY.search(text):
        raise too_deep()
    return [tomllib.loads(text)]


def _parse_yaml(text: str) -> list[Any]:
    _check_yaml(text)
    return [document for document in yaml.load_all(text, _Loader) if document is not None]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's safe loader, with numbers as people write them and no key given twice."""

    yaml_implicit_resolvers: ClassVar = {
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$", re.IGNORECASE))
            for tag, pattern in _YAML_SCALARS.items()
        ]
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        pairs: list[tuple[yaml.Node, yaml.Node]] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"a key is not a name: line {key.start_mark.line + 1}")
            if not (pairs and value.value == "" and re.fullmatch(r"[0-9.]+", key.value)):
                pairs.append((key, value))
                continue
            # To YAML, `{m: 4,096}` is `m: 4` and a key `096` that has no value.
            name, start = pairs.pop()
            whole = f"{start.value},{key.value}"
            if start.end_mark is None or key.start_mark.index != start.end_mark.index + 1:
                raise ValueError(f"{key.value} has no key: line {key.start_mark.line + 1}")
            pairs.append(
                (name, yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, whole, None, key.end_mark))
            )
        unique_keys((k.value, self.construct_object(v, True)) for k, v in pairs if k.value != "<<")
        node.value = pairs
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def _check_yaml(text: str) -> None:
    """Refuse tags, and a document that is too large or too deep once its aliases are expanded.

    This reads events one at a time, whereas loading recurses, in C, as deep as the text nests.
    """
    total = 0
    anchored: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if (tag := getattr(event, "tag", None)) not in (None, "!", _Loader.DEFAULT_SCALAR_TAG):
            raise InputError(f"the tag {shown(tag)} is not allowed: remove it")
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise InputError(f"the alias {shown(event.anchor)} contains itself: remove it")
            total += anchored.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_YAML_VALUE
            total += anchored[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = total - before
        if total > MAX_YAML_VALUES:
            raise InputError(f"it has over {MAX_YAML_VALUES} values, aliases included: split it")
        if len(open_nodes) > MAX_DEPTH:
            raise too_deep()


def _plain(value: Any, depth: int) -> Any:
    """A copy of `value` that can go to a daemon as JSON. Dates and infinities become text."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, int) and value.bit_length() > 128:
        raise InputError("a number has more than 128 bits: check the file's sizes")
    if value is None or isinstance(value, int | str):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else str(value)
