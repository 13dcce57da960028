"""Compiles an entry with no GPU, into a cache that any number of processes may share."""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmtune.core.errors import CompileError
from gemmtune.core.keys import content_key
from gemmtune.core.settings import cache_directory
from gemmtune.kernels.contract import Resources
from gemmtune.kernels.source import source_digest, triton_version
from gemmtune.kernels.tl.codegen import epilogue_function
from gemmtune.kernels.tl.signature import Argument, Entry, leaves
from gemmtune.kernels.tl.variant import Variant

# The files that decide what a binary holds.
EPILOGUE_SOURCES = (
    "tl/binary.py",
    "tl/codegen.py",
    "tl/device/elementwise.py",
    "tl/device/store.py",
    "tl/signature.py",
    "tl/variant.py",
)
GEMM_SOURCES = (*EPILOGUE_SOURCES, "tl/device/gemm.py", "tl/device/tiles.py")


@dataclass(frozen=True)
class Binary:
    """A cubin and all that is needed to launch it."""

    name: str
    threads: int
    shared_bytes: int
    registers: int
    spill_bytes: int
    parameter_bytes: list[int]
    tensor_maps: list[dict[str, Any]]  # each descriptor's swizzle, element size and box
    cubin: bytes

    @property
    def resources(self) -> Resources:
        return Resources(self.shared_bytes, self.registers, self.spill_bytes)


@dataclass(frozen=True, repr=False)
class _Constants:
    """A variant as Triton's compiler wants it: fields are `constexpr`, and its name is short."""

    variant: Variant

    def __getattr__(self, name: str) -> Any:
        from triton.language import constexpr

        if name == "variant":  # not set yet, while being copied
            raise AttributeError(name)
        return constexpr(getattr(self.variant, name))

    def __repr__(self) -> str:
        return content_key(self.variant)


def device_function(entry: Entry) -> Any:
    module, name = entry.function.split(".")
    return getattr(importlib.import_module(f"gemmtune.kernels.tl.device.{module}"), name)


def binary_for(entry: Entry, arch: int) -> Binary:
    """From the cache, or compiled into it."""
    key = content_key((entry, arch, triton_version(), source_digest(*GEMM_SOURCES)))
    path = cache_directory() / "triton" / f"{key}.bin"
    binary = _read(path)
    if binary is None:
        binary = _extract(compile_entry(entry, arch))
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            _write(path, binary)
    return binary


def compile_entry(entry: Entry, arch: int) -> Any:
    """Triton's compiled kernel, with every stage of its IR."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = device_function(entry)
    if not isinstance(function, triton.JITFunction):
        raise CompileError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    types = [*_types(entry.arguments), "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        {"V": _Constants(entry.variant), "EPILOGUE": epilogue_function(entry.graph)},
        {
            path: [["tt.divisibility", argument.divisor]]
            for path, argument in leaves(entry.arguments)
            if argument.divisor > 1
        },
    )
    options = {"num_warps": entry.variant.warps, "num_stages": entry.variant.stages}
    try:
        return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        last = (str(cause).strip().splitlines() or [type(cause).__name__])[-1]
        raise CompileError(f"Triton failed on {entry.function}: {last[:300]}") from error


def _types(tree: Any) -> Any:
    return tree.type if isinstance(tree, Argument) else tuple(_types(branch) for branch in tree)


def _extract(compiled: Any) -> Binary:
    meta = compiled.metadata
    if meta.global_scratch_size or meta.profile_scratch_size or meta.num_ctas != 1:
        raise CompileError("the kernel wants scratch memory or a cluster, which is not provided")
    header = re.search(r"\.entry\s+\w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert header is not None
    parameters = re.findall(r"\.[bfsu](\d+) [^,\[]*(?:\[(\d+)\])?", header.group(1))
    cubin = compiled.asm["cubin"]
    registers, spill_bytes = _register_use(cubin)
    return Binary(
        meta.name,
        32 * meta.num_warps,
        meta.shared,
        registers,
        spill_bytes,
        [int(bits) // 8 * int(count or 1) for bits, count in parameters],
        [
            {name: described[name] for name in ("swizzle", "elem_size", "block_size")}
            for described in meta.tensordesc_meta or ()
        ],
        cubin,
    )


def _register_use(cubin: bytes) -> tuple[int, int]:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=False)
    found = re.search(r"REG:(\d+) STACK:(\d+)", report.stdout)
    if found is None:
        raise CompileError(f"cuobjdump cannot read the kernel: {report.stderr.strip()[:200]}")
    return int(found.group(1)), int(found.group(2))


# A cache file is a SHA-256 digest of the rest, one line of JSON, and the cubin.


def _read(path: Path) -> Binary | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        return None
    header, _, cubin = content[32:].partition(b"\n")
    return Binary(**json.loads(header), cubin=cubin)


def _write(path: Path, binary: Binary) -> None:
    header = dataclasses.asdict(binary)
    del header["cubin"]
    content = json.dumps(header).encode() + b"\n" + binary.cubin
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", delete=False) as file:
        file.write(hashlib.sha256(content).digest() + content)
    os.replace(file.name, path)
