"""YAML as plain data, with its aliases counted before any is expanded."""

import re
from typing import Any

import yaml

from gemmtune.core.errors import InputError
from gemmtune.workloads.fields import MAX_DEPTH, shown, unique_keys

MAX_VALUES = 100_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_CHARACTERS_PER_VALUE = 64


def parse_yaml(text: str) -> Any:
    """The document, or a list of them if there are several."""
    try:
        _check_size(text)
        documents = [_value(node) for node in yaml.compose_all(text, _Loader)]
    except yaml.MarkedYAMLError as error:
        line = f": line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "; indent with spaces, not tabs" if re.search(r"(?m)^ *\t", text) else ""
        raise ValueError(f"{error.problem}{line}{tabs}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    documents = [document for document in documents if document is not None]
    return documents[0] if len(documents) == 1 else documents


def _check_size(text: str) -> None:
    """Events come one at a time, whereas composing recurses, in C, as deep as the text nests."""
    total = 0
    anchored: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise InputError(f"the alias {shown(event.anchor)} contains itself: remove it")
            total += anchored.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            total += anchored[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = total - before
        if total > MAX_VALUES:
            raise InputError(f"the file has over {MAX_VALUES} values, aliases included: split it")
        if len(open_nodes) > MAX_DEPTH:
            raise InputError(f"the file nests more than {MAX_DEPTH} levels deep: flatten it")


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node)
    return node.value if getattr(node, "style", None) else _scalar(node.value)


def _mapping(node: yaml.MappingNode) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    own = []
    for key, item in node.value:
        line, value = key.start_mark.line + 1, _value(item)
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"a key is not a name: line {line}")
        if key.value != "<<":
            own.append((key.value, value))
            continue
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise ValueError(f"<< merges only mappings: line {line}")
            inherited = parent | inherited
    return inherited | unique_keys(own)


def _scalar(text: str) -> Any:
    """PyYAML's own rules would read `0100` as 64, `1:30` as 90 and `no` as false."""
    if re.fullmatch(r"[+-]?[0-9][0-9_]{0,30}", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[+-]?[0-9]{1,30}(\.[0-9]+)?([eE][+-]?[0-9]+)?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)
