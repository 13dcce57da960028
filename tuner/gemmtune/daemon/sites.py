"""Sites that were read before. Checking a site and making its key would be most of a lookup."""

import marshal
from typing import Any

from gemmtune.core.problem import Site
from gemmtune.core.wire import from_data

MAX_BYTES = 16 << 20


class KnownSites:
    def __init__(self) -> None:
        self._known: dict[bytes, Site] = {}
        self._bytes = 0

    def read(self, data: Any) -> Site:
        """As `from_data`."""
        text = marshal.dumps(data, 2)  # only ever a key; later formats vary with reference counts
        if (site := self._known.get(text)) is None:
            site = from_data(Site, data)
            if self._bytes > MAX_BYTES:
                self._known, self._bytes = {}, 0
            self._known[text] = site
            self._bytes += len(text)
        return site
