"""The devices of the daemon's own machine."""

import re
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from gemmtune.core.errors import InputError
from gemmtune.daemon.fleet.messages import Open
from gemmtune.daemon.fleet.transport import Link, ProcessLink


@dataclass
class LocalDevice:
    """One of this machine's `count` devices, as a `WorkerHost`.

    Workers in the daemon's own environment open `database` directly.
    """

    name: str
    count: int
    share_gpu: bool
    database: str | None
    is_local: bool = True

    def start(self, python: str | None, stop: threading.Event) -> tuple[Link, Open]:
        # Another environment may have no driver for the database, or a newer schema.
        database = self.database if python is None else None
        return ProcessLink(python), Open(self.name, self.share_gpu, self.count, database)


def device_names(text: str) -> list[str]:
    """Parse `--device`, such as `auto`, `cpu` or `cuda:0,cuda:1`, into device names."""
    if text in ("auto", "cpu"):
        return [text]
    found = [re.fullmatch(r"cuda(?::([0-9]{1,2}))?", part.strip()) for part in text.split(",")]
    names = [f"cuda:{int(match[1] or 0)}" for match in found if match]
    if len(names) < len(found):
        raise InputError(f"the device is {text!r}: use auto, cpu, cuda:N or cuda:N,cuda:M")
    if len(set(names)) < len(names):
        raise InputError(f"the devices {text!r} name one GPU twice: name each once")
    return names


def check_interpreters(pythons: Sequence[str]) -> None:
    for python in pythons:
        if shutil.which(python) is None:
            raise InputError(f"{python!r} is not a program: give the path of a bin/python")
