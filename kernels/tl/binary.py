"""Compiles a Triton kernel to a cubin, with no GPU."""

import dataclasses
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gemmtune.core.errors import CompileError
from gemmtune.core.keys import content_key
from gemmtune.core.target import Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.cache import Compiled, triton_compile
from gemmtune.kernels.cubin import Resources, register_use
from gemmtune.kernels.tl.codegen import epilogue_function
from gemmtune.kernels.tl.signature import Entry, leaves, mapped
from gemmtune.kernels.tl.variant import Variant
from gemmtune.kernels.versions import kernels_digest, triton_version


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
    chained: bool = False  # it waits for the previous kernel itself, so it may start early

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
    """The `triton.jit` function that an entry names."""
    module, name = entry.function.split(".")
    return getattr(importlib.import_module(f"gemmtune.kernels.tl.device.{module}"), name)


@dataclass(frozen=True)
class TritonBuild(Build):
    """An entry, compiled for one architecture."""

    entry: Entry
    arch: int

    family = "triton"
    typical_s = 0.5

    def key(self) -> str:
        return content_key((self.entry, self.arch, triton_version(), kernels_digest()))

    def compile(self) -> Compiled:
        return _extract(compile_entry(self.entry, self.arch))


def builds_for(entries: Iterable[Entry], device: Device) -> list[Build]:
    """The entries' builds. A CPU interprets them, and needs none."""
    return [TritonBuild(entry, device.arch) for entry in entries if device.is_gpu]


def binary_for(entry: Entry, arch: int) -> Binary:
    """An entry's binary, from the cache or compiled into it."""
    facts, cubin = TritonBuild(entry, arch).binary()
    return Binary(**facts, cubin=cubin)


def compile_entry(entry: Entry, arch: int) -> Any:
    """Compile an entry, and return Triton's result, which has every stage of the IR."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = device_function(entry)
    if not isinstance(function, triton.JITFunction):
        raise CompileError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    v = dataclasses.replace(entry.variant, chained=arch >= 90)
    types = [*mapped(entry.arguments, lambda argument: argument.type), "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        {"V": _Constants(v), "EPILOGUE": epilogue_function(entry.graph, v)},
        {
            path: [["tt.divisibility", argument.divisor]]
            for path, argument in leaves(entry.arguments)
            if argument.divisor > 1
        },
    )
    options = {
        "num_warps": v.warps,
        "num_stages": v.stages,
        "enable_fp_fusion": True,
        "maxnreg": v.most_registers,
    }
    try:
        return triton_compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    except Exception as error:
        raise CompileError(f"Triton failed on {entry.function}: {cause_of(error)}") from error


def cause_of(error: BaseException) -> str:
    """The cause of one of Triton's errors, whose messages start with the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip(" ^")]
    return lines[-1].strip()[:300] if lines else type(error).__name__


def parameter_bytes(ptx: str) -> list[int]:
    """The size of each of a kernel's parameters."""
    header = re.search(r"\.entry\s+\w+\((.*?)\)", ptx, re.DOTALL)
    assert header is not None
    parameters = re.findall(r"\.[bfsu](\d+) [^,\[]*(?:\[(\d+)\])?", header.group(1))
    return [int(bits) // 8 * int(count or 1) for bits, count in parameters]


def _leaves_registers_in_flight(ttgir: str) -> bool:
    """Whether a kernel has the race that `variant.awaits_dots` describes."""
    from_registers = re.search(r"warp_group_dot %[^\n]*? : tensor<", ttgir)
    return bool(from_registers and re.search(r"warp_group_dot_wait [^\n]*pendings = [1-9]", ttgir))


def _extract(compiled: Any) -> Compiled:
    """The fields of a `Binary`, from Triton's compiled kernel."""
    meta = compiled.metadata
    if meta.global_scratch_size or meta.profile_scratch_size or meta.num_ctas != 1:
        raise CompileError("the kernel wants scratch memory or a cluster, which is not provided")
    if _leaves_registers_in_flight(compiled.asm["ttgir"]):
        raise CompileError("a dot would still be reading its registers when they are used again")
    cubin = compiled.asm["cubin"]
    registers, spill_bytes = register_use(cubin)
    return {
        "name": meta.name,
        "threads": 32 * meta.num_warps,
        "shared_bytes": meta.shared,
        "registers": registers,
        "spill_bytes": spill_bytes,
        "parameter_bytes": parameter_bytes(compiled.asm["ptx"]),
        "chained": "griddepcontrol.wait" in compiled.asm["ptx"],
        "tensor_maps": [
            {name: described[name] for name in ("swizzle", "elem_size", "block_size")}
            for described in meta.tensordesc_meta or ()
        ],
    }, cubin
