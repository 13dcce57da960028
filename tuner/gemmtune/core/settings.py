"""Settings that come from the environment."""

import os
from pathlib import Path
from urllib.parse import unquote

import platformdirs

from gemmtune.core.errors import InputError
from gemmtune.core.target import FAMILIES

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def database_url() -> str:
    """`GEMMTUNE_DB`, or SQLite in the user's data directory."""
    default = platformdirs.user_data_path("gemmtune") / "gemmtune.db"
    return os.environ.get("GEMMTUNE_DB") or f"sqlite:///{default}"


def daemon_url() -> str | None:
    """`GEMMTUNE_URL`, if a daemon is named."""
    return os.environ.get("GEMMTUNE_URL", "").strip().rstrip("/") or None


def token() -> str | None:
    """`GEMMTUNE_TOKEN`, which a client sends as `Authorization: Bearer TOKEN`."""
    return os.environ.get("GEMMTUNE_TOKEN", "").strip() or None


def trusted_network() -> bool:
    """Whether `GEMMTUNE_TRUSTED_NETWORK` lets tokens go off loopback without TLS."""
    return _is_on("GEMMTUNE_TRUSTED_NETWORK")


def snapshot() -> str | None:
    """`GEMMTUNE_SNAPSHOT`, if a file or a name is pinned."""
    return os.environ.get("GEMMTUNE_SNAPSHOT", "").strip() or None


def snapshot_directory(url: str | None = None) -> Path:
    """Where snapshots are found by name: beside a SQLite file, else in the data directory."""
    scheme, _, path = (url or database_url()).strip().partition(":///")
    if scheme.startswith("sqlite") and path not in ("", ":memory:"):
        return Path(os.path.expanduser(unquote(path)) + "-snapshots").absolute()
    return platformdirs.user_data_path("gemmtune") / "gemmtune.db-snapshots"


def cache_directory() -> Path:
    """`GEMMTUNE_CACHE`, or the user's cache directory: compiled kernels, safe to delete."""
    return Path(os.environ.get("GEMMTUNE_CACHE") or platformdirs.user_cache_path("gemmtune"))


def kernel_modules() -> tuple[str, ...]:
    """`GEMMTUNE_KERNELS`: the modules and files, between commas, whose kernels may be tuned."""
    names = (name.strip() for name in os.environ.get("GEMMTUNE_KERNELS", "").split(","))
    return tuple(
        os.path.abspath(os.path.expanduser(name)) if name.endswith(".py") else name
        for name in names
        if name
    )


def preferred_family() -> str | None:
    """`GEMMTUNE_KERNEL`: the kernel family that runs every GEMM that it can take."""
    family = os.environ.get("GEMMTUNE_KERNEL", "").strip().lower() or None
    if family not in (None, *FAMILIES):
        raise InputError(f"GEMMTUNE_KERNEL is {family!r}: set it to one of {', '.join(FAMILIES)}")
    return family


def job_folder() -> Path | None:
    """`GEMMTUNE_RUN`: the folder that `gemmtune run` has made for the job's processes."""
    folder = os.environ.get("GEMMTUNE_RUN")
    return Path(folder) if folder else None


def serving() -> bool | None:
    """Whether `GEMMTUNE_SERVING` has the engines' plugins on, or `None` if it is not set."""
    value = os.environ.get("GEMMTUNE_SERVING", "").strip()
    if value.lower() not in (*_ON, *_OFF, ""):
        raise InputError(f"GEMMTUNE_SERVING is {value!r}: use 1 or 0")
    return value.lower() in _ON if value else None


def disabled() -> bool:
    """Whether `GEMMTUNE_DISABLE` asks for stock torch."""
    return _is_on("GEMMTUNE_DISABLE")


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in _ON
