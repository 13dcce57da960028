"""Sites and targets that were read before. Checking and keying them would be most of a lookup."""

import marshal
from typing import Any, Generic, TypeVar

from gemmtune.core.wire import from_data

MAX_BYTES = 16 << 20

T = TypeVar("T")


class Known(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._known: dict[bytes, T] = {}
        self._bytes = 0

    def read(self, data: Any) -> T:
        """As `from_data`."""
        text = marshal.dumps(data, 2)  # only ever a key; later formats vary with reference counts
        if (value := self._known.get(text)) is None:
            value = from_data(self._kind, data)
            if self._bytes > MAX_BYTES:
                self._known, self._bytes = {}, 0
            self._known[text] = value
            self._bytes += len(text)
        return value
