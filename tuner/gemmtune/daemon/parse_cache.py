"""A cache of parsed sites or targets. Checking and keying them would be most of a lookup's cost."""

import marshal
from typing import Any, Generic, TypeVar

from gemmtune.core.wire import from_data

MAX_BYTES = 32 << 20

T = TypeVar("T")


class ParseCache(Generic[T]):
    """`from_data` for one type, memoised. It starts afresh when its keys exceed `MAX_BYTES`."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._parsed: dict[bytes, T] = {}
        self._bytes = 0

    def read(self, data: Any) -> T:
        key = marshal.dumps(data, 2)  # only ever a key; later formats vary with reference counts
        if (value := self._parsed.get(key)) is None:
            value = from_data(self._kind, data)
            if self._bytes > MAX_BYTES:
                self._parsed, self._bytes = {}, 0
            self._parsed[key] = value
            self._bytes += len(key)
        return value
