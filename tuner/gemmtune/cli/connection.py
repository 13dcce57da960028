"""Choosing and opening what a command works on: a daemon, or the database itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gemmtune.core import settings
from gemmtune.core.errors import InputError
from gemmtune.search.limits import require_device_name

if TYPE_CHECKING:
    from gemmtune.core.target import Target
    from gemmtune.db.store import Store


def daemon_url(url: str | None, db: str | None, device: str = "auto") -> str | None:
    """The URL of the daemon to use, or `None` for the database. Flags outrank the environment."""
    if url and db:
        raise InputError("--url and --db name two places: give one")
    if url and device != "auto":
        raise InputError("a daemon has its own device: leave out --url or --device")
    return None if db or device != "auto" else url or settings.daemon_url()


def local_target(device: str) -> Target:
    """The target of a device of this machine."""
    require_device_name(device)
    import torch

    from gemmtune.kernels.registry import describe_device, target_for

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    index = int(device.partition(":")[2] or 0)
    if device != "cpu" and index >= (count := torch.cuda.device_count()):
        raise InputError(f"cannot use device {device}: this machine has {count} CUDA GPUs")
    chosen = torch.device("cpu") if device == "cpu" else torch.device("cuda", index)
    return target_for(describe_device(chosen))


@contextmanager
def stored(db: str | None) -> Iterator[tuple[Store, str]]:
    """Open the database read-only, and yield it with its name. A missing one reads as empty."""
    from gemmtune.db.database import Database
    from gemmtune.db.store import Store

    url = db or settings.database_url()
    existing = Store.open_existing(url)
    name = existing.database.name if existing else f"{Database(url).name} (not created yet)"
    with existing or Store("sqlite://") as store:
        yield store, name


def existing(db: str | None, *, writable: bool = True) -> Store:
    """Open a database that must exist already, so that a mistyped name creates none."""
    from gemmtune.db.database import Database
    from gemmtune.db.store import Store

    url = db or settings.database_url()
    if store := Store.open_existing(url, writable=writable):
        return store
    raise InputError(f"there is no database at {Database(url).name}: correct its URL")
