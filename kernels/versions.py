"""What a family's results depend on."""

import functools
import hashlib
import importlib.metadata
import importlib.resources


def read_data(path: str) -> str:
    """A file that is named relative to this package."""
    root = importlib.resources.files("gemmtune.kernels.tl")
    return root.joinpath("..", path).read_text(encoding="utf-8")


@functools.cache
def source_digest(*paths: str) -> str:
    """A digest of source files, named relative to this package. Line endings do not count."""
    root = importlib.resources.files("gemmtune.kernels.tl")
    digest = hashlib.sha256()
    for path in paths:
        digest.update(root.joinpath("..", path).read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]


@functools.cache
def triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:  # nightly builds use another package name
        import triton

        return str(triton.__version__)
