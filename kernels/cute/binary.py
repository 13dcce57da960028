"""Compiles a variant with no GPU, and loads it as a TVM-FFI function."""

import contextlib
import functools
import importlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmtune.core.errors import CompileError, LaunchError, first_line
from gemmtune.core.keys import content_key
from gemmtune.core.process import instruction_set
from gemmtune.kernels.build import Build
from gemmtune.kernels.cache import Compiled, scratch_folder
from gemmtune.kernels.cubin import Resources, register_use
from gemmtune.kernels.cute import linking
from gemmtune.kernels.cute.variant import Variant
from gemmtune.kernels.versions import cute_tool_versions, kernels_digest

SIZE_ARGUMENTS = 20  # the integers that `sm90.host.Call` begins with
_ABORTS = b"cuda_dialect_assert_success\0"  # a function of the DSL's runtime

_DSL_LOCK = threading.Lock()  # the DSL is not thread-safe
# A failed load leaves a lock held in the DSL's runtime, and the next one would wait for ever.
_load_failures: list[str] = []


def _keep_off_the_driver() -> None:
    """Import the DSL in a process that only compiles, without a query for a GPU.

    It is kept from the frameworks that it would import if it could, which take seconds.
    """
    if "cutlass" not in sys.modules:
        os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
        hidden = {"jax", "torch"} - sys.modules.keys()
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            importlib.import_module("cutlass")
            importlib.import_module("tvm_ffi")
        finally:
            for name in hidden:
                del sys.modules[name]


@contextlib.contextmanager
def using_the_dsl() -> Iterator[None]:
    """Have the DSL to oneself, in order to compile. Any failure raises `CompileError`."""
    with _DSL_LOCK:
        try:
            if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
                _keep_off_the_driver()
            yield
        except Exception as error:
            raise CompileError(f"CuTe DSL failed: {first_line(error)}") from error


def compile_to_files(v: Variant, folder: Path, symbol: str) -> tuple[bytes, bytes]:
    """Compile a variant into `folder`, and return the host object and the cubin inside it."""
    with using_the_dsl():
        from gemmtune.kernels.cute.sm90.host import compile_variant

        compiled = compile_variant(v, f"--keep-cubin --keep-ptx --dump-dir {folder}")
        compiled.export_to_c(str(folder / "host.o"), function_name=symbol)
    host = (folder / "host.o").read_bytes()
    if _ABORTS in host:
        raise CompileError("this CuTe DSL release would abort the process on a driver error")
    cubin = next(folder.glob("*.cubin")).read_bytes()
    if register_use(cubin)[0] < v.launch_registers:
        raise CompileError("ptxas left the kernel too few registers to share out among its warps")
    return host, cubin


@dataclass(frozen=True)
class CuteBuild(Build):
    """A variant's host object, followed by the same code as a library if it can be linked."""

    variant: Variant

    family = "cute"
    typical_s = 4.0

    def key(self) -> str:
        # The host function is native code, and the DSL takes no other target for it under TVM-FFI.
        tools = cute_tool_versions(), kernels_digest(), instruction_set()
        return content_key((self.variant, *tools))

    def compile(self) -> Compiled:
        symbol = f"gemmtune_{self.key()}"
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            host, cubin = compile_to_files(self.variant, Path(folder), symbol)
            runtime, library = linking.link(Path(folder) / "host.o") or (None, b"")
        facts = {"symbol": symbol, "registers": register_use(cubin)}
        return facts | {"runtime": runtime, "object_bytes": len(host)}, host + library


def resources_of(v: Variant) -> Resources:
    return Resources(v.shared_bytes, *CuteBuild(v).binary()[0]["registers"])


def _opened(facts: dict[str, Any], content: bytes) -> Callable[..., None]:
    """Load the host function from the library or, failing that, from the object."""
    symbol, runtime, split = facts["symbol"], facts["runtime"], facts["object_bytes"]
    function = linking.open_library(runtime, content[split:], symbol) if runtime else None
    return linking.open_object(content[:split], symbol) if function is None else function


def driver_status(error: Exception) -> int | None:
    """The CUDA error code behind a host function's exception, if the driver caused it."""
    # It is a plain RuntimeError unless the DSL has been imported, which has a class for it.
    message = getattr(error, "raw_tvm_ffi_message", None) or str(error)
    found = re.match(r"CUDA Error Code: (\d+)", message)
    return int(found[1]) if found else None


@functools.cache  # never unloaded: a CUDA graph may still hold the kernel
def host_function(v: Variant) -> Callable[..., None]:
    """The function that launches a variant, with its kernel loaded. Raises `LaunchError`."""
    compiled = CuteBuild(v).binary()
    with _DSL_LOCK:
        if _load_failures:
            raise LaunchError(_load_failures[0])
        try:
            function = _opened(*compiled)
            function([0] * (SIZE_ARGUMENTS + v.other_arguments) + [0.0] * v.graph.scalars, None)
        except Exception as error:
            _load_failures.append(f"CuTe DSL cannot load a kernel: {first_line(error)}")
            raise LaunchError(_load_failures[0]) from error
    return function
