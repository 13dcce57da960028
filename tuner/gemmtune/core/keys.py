"""Content keys: the same value gives the same key on any machine."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any


def _plain(value: Any) -> dict[str, Any]:
    # Fields at their default are left out, so a new field with a default changes no stored key.
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.compare and getattr(value, field.name) != field.default
    }


def canonical_json(value: Any) -> str:
    """The one JSON spelling of a value made of dataclasses, containers, strings and numbers."""
    return json.dumps(value, default=_plain, sort_keys=True, separators=(",", ":"))


def content_key(value: Any) -> str:
    """A 96-bit digest of `canonical_json`, in hex."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:24]


@functools.cache
def code_digest(*folders: str) -> str:
    """A digest of every Python file under these folders of the package."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for folder in folders:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:24]
