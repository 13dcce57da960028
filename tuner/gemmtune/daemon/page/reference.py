"""Laying out an OpenAPI description as the sections of `docs.html`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = dict[str, Any]

_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "over {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "under {}",
    "minLength": "length at least {}",
    "maxLength": "length at most {}",
    "minItems": "length at least {}",
    "maxItems": "length at most {}",
    "pattern": "matches {}",
}


class Word(NamedTuple):
    """A piece of a type's spelling. With a `link`, it names that schema."""

    text: str
    link: str | None = None


@dataclass(frozen=True)
class Line:
    """A row of a section: a parameter, a body, a response or a field."""

    name: str
    kind: list[Word]
    notes: list[str]


@dataclass(frozen=True)
class Section:
    """The documentation of one route, or of one named schema."""

    anchor: str
    title: str
    paragraphs: list[str]
    lines: list[Line]
    examples: list[str]


def routes(description: Schema) -> list[Section]:
    return [
        _route(f"{method.upper()} {path}", operation)
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    ]


def schemas(description: Schema) -> list[Section]:
    sections = []
    for name, schema in description.get("components", {}).get("schemas", {}).items():
        fields = [
            _line(field, its, "required" if field in schema.get("required", ()) else "")
            for field, its in schema.get("properties", {}).items()
        ]
        lines = fields or [_line("value", schema)]
        sections.append(Section(name, name, _paragraphs(schema), lines, []))
    return sections


def _route(title: str, operation: Schema) -> Section:
    """Describe one route: its parameters, its body and its responses."""
    lines = [
        _line(it["name"], it["schema"], f"in the {it['in']}")
        for it in operation.get("parameters", ())
    ]
    examples = []
    for content in operation.get("requestBody", {}).get("content", {}).values():
        lines.append(_line("body", content["schema"]))
        examples += [json.dumps(it) for it in content["schema"].get("examples", ())]
    for status, response in operation["responses"].items():
        for media, content in response.get("content", {"": {}}).items():
            lines.append(_line(f"answer {status}", content.get("schema", {}), media))
    return Section(operation["operationId"], title, _paragraphs(operation), lines, examples)


def _paragraphs(described: Schema) -> list[str]:
    return [text for text in described.get("description", "").split("\n\n") if text]


def _line(name: str, schema: Schema, note: str = "") -> Line:
    """Describe one value: its type, its default and its bounds."""
    notes = [note] if note else []
    if "default" in schema:
        notes.append(f"default {json.dumps(schema['default'])}")
    for choice in schema.get("anyOf", [schema]):
        notes += [
            text.format(_plain(choice[key])) for key, text in _BOUNDS.items() if key in choice
        ]
    return Line(name, list(_spell(schema)), notes)


def _plain(bound: object) -> object:
    return int(bound) if isinstance(bound, float) and bound.is_integer() else bound


def _spell(schema: Schema) -> Iterator[Word]:
    """Spell out a schema's type, with links to the named schemas in it."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield Word(name, name)
    elif "enum" in schema or "const" in schema:
        yield Word(" | ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    elif "anyOf" in schema:
        yield from _joined(schema["anyOf"], " | ")
    elif "prefixItems" in schema:
        yield from (Word("["), *_joined(schema["prefixItems"], ", "), Word("]"))
    elif "items" in schema:
        yield from (Word("["), *_spell(schema["items"]), Word(", ...]"))
    elif isinstance(values := schema.get("additionalProperties"), dict):
        yield from (Word("{string: "), *_spell(values), Word("}"))
    else:
        yield Word(schema.get("type", "any"))


def _joined(parts: list[Schema], between: str) -> Iterator[Word]:
    for index, part in enumerate(parts):
        if index:
            yield Word(between)
        yield from _spell(part)
