"""Settings that come from the environment."""

import os
from pathlib import Path

import platformdirs


def database_url() -> str:
    """`GEMMTUNE_DB`, or SQLite in the user's data directory."""
    default = platformdirs.user_data_path("gemmtune") / "gemmtune.db"
    return os.environ.get("GEMMTUNE_DB") or f"sqlite:///{default}"


def daemon_url() -> str | None:
    """`GEMMTUNE_URL`, if a daemon is named."""
    return os.environ.get("GEMMTUNE_URL", "").strip().rstrip("/") or None


def cache_directory() -> Path:
    """`GEMMTUNE_CACHE`, or the user's cache directory: compiled kernels, safe to delete."""
    return Path(os.environ.get("GEMMTUNE_CACHE") or platformdirs.user_cache_path("gemmtune"))


def disabled() -> bool:
    """Whether `GEMMTUNE_DISABLE` asks for stock torch."""
    return os.environ.get("GEMMTUNE_DISABLE", "").lower() in ("1", "true", "yes", "on")
