"""The cache of compiled kernels, which any number of processes may share.

A file is a SHA-256 digest of the rest, one line of JSON, and the binary. It appears whole, by a
rename, and one that is damaged counts as absent.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gemmtune.core.settings import cache_directory

Compiled = tuple[dict[str, Any], bytes]


def cached(family: str, key: str, compile_: Callable[[], Compiled]) -> Compiled:
    """A binary and the facts about it: from the cache, or compiled into it."""
    path = cache_directory() / family / f"{key}.bin"
    compiled = _read(path)
    if compiled is None:
        compiled = compile_()
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            _write(path, compiled)
    return compiled


def _read(path: Path) -> Compiled | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        return None
    header, _, binary = content[32:].partition(b"\n")
    return json.loads(header), binary


def _write(path: Path, compiled: Compiled) -> None:
    content = json.dumps(compiled[0]).encode() + b"\n" + compiled[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        os.replace(draft, path)
