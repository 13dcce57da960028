"""A kernel's host object as a shared library, which a job loads without importing the DSL.

That import takes a second, and brings JAX with it where that is installed. It is still the way to
load a kernel that could not be linked, or whose library cannot be opened.
"""

import ctypes
import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from gemmtune.kernels.cache import scratch_folder

LINK_S = 60.0

# The object would unload its kernel as the process ends, or a fork of it. That calls the driver,
# and takes a lock that a failed load leaves held.
_NO_DESTRUCTOR = "SECTIONS { /DISCARD/ : { *(.fini_array*) } } INSERT BEFORE .text;"


def link(host: Path) -> tuple[str, bytes] | None:
    """Link a host object, and return the DSL runtime's relative path and the library.

    Returns `None` if there is no C compiler.
    """
    from cutlass import cute

    needed = cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    runtime = next((path for path in needed if "cute_dsl_runtime" in Path(path).name), None)
    if runtime is None:
        return None
    library, script = host.with_suffix(".so"), host.with_suffix(".ld")
    # With no C library named, it needs no version of one that another machine may lack.
    flags = ["-shared", "-nostdlib", "-T", str(script), "-o", str(library)]
    command = [os.environ.get("CC") or "cc", *flags, str(host), *needed]
    try:
        script.write_text(_NO_DESTRUCTOR)
        subprocess.run(command, check=True, capture_output=True, timeout=LINK_S)
        return os.path.relpath(runtime, _package()), library.read_bytes()
    except (OSError, subprocess.SubprocessError):
        return None


def open_library(runtime: str, library: bytes, symbol: str) -> Callable[..., None] | None:
    """The library's function, or `None` if the runtime differs or temporary files may not run."""
    import tvm_ffi

    try:
        ctypes.CDLL(os.path.join(_package(), runtime))  # the library asks for it by name alone
        with tempfile.NamedTemporaryFile(suffix=".so", dir=scratch_folder()) as file:
            file.write(library)
            file.flush()
            return tvm_ffi.load_module(file.name)[symbol]
    except Exception:
        return None


def open_object(host: bytes, symbol: str) -> Callable[..., None]:
    """The host object's function, loaded by the DSL."""
    from cutlass import cute

    with tempfile.NamedTemporaryFile(suffix=".o", dir=scratch_folder()) as file:
        file.write(host)
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[symbol]


def _package() -> str:
    """The folder of the installed DSL, found without importing it."""
    spec = importlib.util.find_spec("cutlass")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("CuTe DSL is not installed")
    return os.path.dirname(spec.origin)
