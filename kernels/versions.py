"""The versions that a kernel family's results depend on. Reading them imports no compiler.

A family's version is its revision and the versions of its tools. When either changes, its stored
winners are verified and timed again before they are served.
"""

import contextlib
import functools
import importlib.metadata

from gemmtune.core.keys import code_digest

# Raise a family's revision when a change can alter what a config computes, or how fast it runs.
REVISIONS = {"triton": 1, "cute": 1, "library": 1}

_CUTE_TOOLS = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
_LEAST_CUTE = (4, 7)


def family_versions(family: str, tools: dict[str, str]) -> dict[str, str]:
    """A built-in family's entry in a target. All three run Triton kernels for some epilogues."""
    return {"revision": str(REVISIONS[family]), "triton": triton_version(), **tools}


def kernels_digest() -> str:
    """A digest of all the code that a compiled kernel can depend on, for the keys of caches."""
    return code_digest("core", "kernels")


@functools.cache
def triton_version() -> str:
    """The installed Triton's version."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:  # nightly builds use another package name
        import triton

        return str(triton.__version__)


@functools.cache
def cute_tool_versions() -> dict[str, str]:
    """The versions of those of CuTe's tools that are installed, by package name."""
    versions = {}
    for name in _CUTE_TOOLS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def why_no_cute() -> str | None:
    """Why the CuTe family cannot be used in this environment, or `None` if it can."""
    versions = cute_tool_versions()
    if len(versions) < len(_CUTE_TOOLS):
        return "CuTe DSL or TVM-FFI is not installed: install the `cute` extra"
    release = versions["nvidia-cutlass-dsl"]
    if tuple(int(part) for part in release.split(".")[:2]) < _LEAST_CUTE:
        return f"CuTe DSL {release} is older than 4.7: install the `cute` extra"
    return None
