"""The argument types of the Triton kernels, in the order that `launch.py` passes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gemmtune.core.dtypes import E4M3, FP4, ITEM_BYTES, QUANTISED
from gemmtune.core.epilogue import Capture, Epilogue, Output, stores_by_tma
from gemmtune.kernels.tl.variant import Variant

_FP8_OPERAND = "fp8 operand"
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "bool": "i1"}
_TYPES |= dict.fromkeys(QUANTISED, "u8")  # an epilogue takes them as bytes
_TYPES[_FP8_OPERAND] = "fp8e4nv"


@dataclass(frozen=True)
class Argument:
    """A Triton type, and what divides the value. A TMA descriptor also has its block's shape."""

    type: str
    divisor: int = 1
    block: tuple[int, ...] = ()


INT = Argument("i32")
_NO_EPILOGUE = Epilogue.identity("float32")


@dataclass(frozen=True)
class Entry:
    """A kernel to compile. `arguments` are nested tuples of `Argument`, one for each parameter."""

    function: str  # "module.name" under `device`
    arguments: tuple[Any, ...]
    variant: Variant
    graph: Epilogue = _NO_EPILOGUE


def leaves(tree: Any, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Argument]]:
    """Each argument in launch order, with its place among the nested tuples."""
    if isinstance(tree, Argument):
        return [(path, tree)]
    return [leaf for i, branch in enumerate(tree) for leaf in leaves(branch, (*path, i))]


def mapped(tree: Any, function: Callable[[Argument], Any]) -> Any:
    """The same nested tuples, of what the function gives for each argument in launch order."""
    if isinstance(tree, Argument):
        return function(tree)
    return tuple(mapped(branch, function) for branch in tree)


def strided(dtype: str, aligned: bool) -> tuple[Argument, ...]:
    """The arguments of a tensor that is passed as a pointer and two strides."""
    stride = Argument("i64", 16 // ITEM_BYTES.get(dtype, 1) if aligned else 1)
    return Argument(f"*{_TYPES[dtype]}", 16 if aligned else 1), stride, stride


def _described(dtype: str, outer: int, inner: int, ragged: bool) -> tuple[Argument, ...]:
    """The arguments of a tensor that TMA moves in boxes of `outer` by `inner`."""
    return _boxed(dtype, (1, 1, outer, inner) if ragged else (1, outer, inner))


def _boxed(dtype: str, block: tuple[int, ...]) -> tuple[Argument, ...]:
    """A TMA descriptor with this box, and two strides that keep the places of `strided`'s."""
    descriptor = Argument(f"tensordesc<{_TYPES[dtype]}{list(block)}>", block=block)
    return descriptor, Argument("i64"), Argument("i64")


def _capture(capture: Capture, aligned: bool) -> tuple[Argument, ...]:
    aligned = aligned and capture.by_column and capture.grain[1] == 1
    return *strided(capture.dtype, aligned), Argument("i64")


def _rows_aligned(v: Variant, dtype: str) -> bool:
    return v.divisors[1] * ITEM_BYTES[dtype] % 16 == 0


def _output(v: Variant, output: Output) -> list[tuple[Argument, ...]]:
    """An output's arguments. Concatenated halves take a descriptor each, so TMA clips the first."""
    step = 2 if output.dtype == FP4 else output.grain[1]
    if v.tma_store and stores_by_tma(output):
        columns = v.strip // step * (2 if output.halves == "interleaved" else 1)
        box = _described(output.dtype, v.block_m, columns, v.ragged_m)
        return [box] * (2 if output.halves == "concatenated" else 1)
    row = max(v.width_divisor // step, 1) * (2 if output.halves else 1)
    padded = output.blocked or (v.ragged and output.grain[1] == 1)
    return [strided(output.dtype, padded or row * ITEM_BYTES[output.dtype] % 16 == 0)]


def _sink(v: Variant, graph: Epilogue) -> tuple[Any, ...]:
    """The last arguments of every kernel that stores: sizes, outputs, captures and scalars."""
    outs = tuple(argument for output in graph.outputs for argument in _output(v, output))
    return (
        (INT, *(Argument("i32", divisor) for divisor in v.divisors)),
        outs,
        tuple(_capture(capture, v.aligned) for capture in graph.captures),
        (Argument("fp32"),) * graph.scalars,
    )


def gemm_entry(v: Variant, graph: Epilogue) -> Entry:
    """The GEMM kernel of this variant and epilogue."""
    a_dtype, b_dtype = (
        _FP8_OPERAND if each == E4M3 and not v.soft_fp8 else each for each in (v.dtype, v.b_dtype)
    )

    def values(dtype: str, size: int, k_major: bool, ragged: bool) -> tuple[Argument, ...]:
        per_item = 2 if dtype == FP4 else 1
        if not v.tma_load:
            return strided(dtype, v.aligned)
        if k_major:
            return _described(dtype, size, v.slice_k // per_item, ragged)
        return _described(dtype, v.slice_k, size // per_item, v.ragged_k)

    def scale(dtype: str) -> tuple[Argument, ...]:
        return (*strided(dtype, aligned=False), Argument("i64")) if dtype else ()

    a = values(a_dtype, v.block_m, v.a_k_major, v.ragged_m) + (Argument("*i32"),) * v.gather
    b = values(b_dtype, v.dot_n, v.b_k_major, v.ragged_n)
    if v.gate == "concatenated" and v.tma_load and not v.two_dots:
        b = _boxed(b_dtype, (1, 2, v.block_n // 2, v.slice_k))
    operands = (a, scale(v.a_scale_dtype)), ((b, scale(v.b_scale_dtype)),) * (2 if v.pair else 1)
    early = (Argument("*u8"), INT) if v.starts_early else ()
    arguments = (*operands, Argument("*i32"), early, INT, INT, *_sink(v, graph))
    return Entry("gemm.gemm", arguments, v, graph)


def finish_entry(v: Variant, graph: Epilogue) -> Entry:
    """The kernel that applies one pass of an epilogue to a stored product."""
    source = strided(v.dtype, _rows_aligned(v, v.dtype))
    return Entry("store.finish", (source, Argument("*i32"), INT, *_sink(v, graph)), v, graph)


def clear_tail_entry(v: Variant) -> Entry:
    """The kernel that zeroes an output past the last offset."""
    out, row_stride, _ = strided(v.dtype, aligned=True)
    return Entry("store.clear_tail", (out, row_stride, Argument("*i32"), INT, INT), v)
