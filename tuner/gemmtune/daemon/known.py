"""Sites and targets that were read before. Checking and keying them would be most of a lookup."""

import marshal
from typing import Any, Generic, TypeVar

from pydantic_core import from_json

from gemmtune.core.wire import from_data

MAX_BYTES = 32 << 20

T = TypeVar("T")


class Known(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._known: dict[bytes, T] = {}
        self._bytes = 0

    def read(self, data: Any) -> T:
        """As `from_data`."""
        key = marshal.dumps(data, 2)  # only ever a key; later formats vary with reference counts
        return self._known.get(key) or self._keep(key, from_data(self._kind, data))

    def read_json(self, text: bytes) -> T:
        """The same for JSON. Text that was seen before is not even parsed."""
        key = b"json" + text  # which no marshalled value begins with
        return self._known.get(key) or self._keep(key, self.read(from_json(text)))

    def _keep(self, key: bytes, value: T) -> T:
        if self._bytes > MAX_BYTES:
            self._known, self._bytes = {}, 0
        self._known[key] = value
        self._bytes += len(key)
        return value
