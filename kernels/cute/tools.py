"""Which CuTe tools are installed. This imports neither them nor torch."""

import functools
import importlib.metadata

HOPPER = 90
_LEAST_VERSION = (4, 7)


@functools.cache
def tool_versions() -> dict[str, str]:
    """Of those tools that are installed. Reading them imports none."""
    versions = {}
    for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def why_absent() -> str | None:
    versions = tool_versions()
    if len(versions) < 2:
        return "CuTe DSL or TVM-FFI is not installed: install the `cute` extra"
    release = versions["nvidia-cutlass-dsl"]
    if tuple(int(part) for part in release.split(".")[:2]) < _LEAST_VERSION:
        return f"CuTe DSL {release} is older than 4.7: install the `cute` extra"
    return None
