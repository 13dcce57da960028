"""The compiled host function: builds the tensor maps, then launches."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import Halves
from gemmtune.kernels.cute.sm90.gather import Tokens
from gemmtune.kernels.cute.sm90.gemm import gemm
from gemmtune.kernels.cute.sm90.schedule import Order
from gemmtune.kernels.cute.sm90.smem import RAGGED_LINES, Problem, ScaleTensor
from gemmtune.kernels.cute.tma_tensors import MAX_MAPS, Plane
from gemmtune.kernels.cute.variant import SCALE_ARGUMENTS, SLAB, Operand, Variant

_SWIZZLES = {
    128: TensorMapSwizzle.s128b,
    64: TensorMapSwizzle.s64b,
    32: TensorMapSwizzle.s32b,
    16: TensorMapSwizzle.none,
}
_ITEMS = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32}
_ANY_INDEX = 0x7FFF0000


def _tensor_map(
    tensor: tuple[Any, ...], shape: tuple[Any, ...], box: tuple[int, ...], ragged: bool, size: int
) -> TensorMap:
    """A tensor map of `shape` (groups, lines, columns), with items of `size` bytes.

    `tensor` is the address and the strides between groups, lines and, if it has them, halves.
    `box` is the lines, columns and halves that one copy moves.
    """
    groups, lines, columns = shape
    group_stride, line_stride, *half = (stride * size >> 4 for stride in tensor[1:])
    if ragged:
        sizes = [columns, RAGGED_LINES, _ANY_INDEX, _ANY_INDEX]
        strides = [line_stride, line_stride, (1 << 30) - line_stride]
    else:
        sizes, strides = [columns, lines, groups], [line_stride, group_stride]
    sizes += [2] * len(half)
    return create_tensor_map_tiled(
        tensor[0],
        _ITEMS[size],
        [Int64(length) for length in sizes],
        strides + half,  # in units of 16 bytes
        [box[1], box[0], *[1] * (1 + ragged), box[2]][: len(sizes)],
        swizzle=_SWIZZLES[box[1] * size],
        l2_promotion=TensorMapL2Promotion.l2_128b,  # 256 costs grouped GEMMs about 3%
    )


def _operand_map(
    tensor: Any, size: Int32, problem: Problem, operand: Operand, gate: Halves | None = None
) -> TensorMap:
    """The tensor map of A or B, whose size along M or N is `size`."""
    address, group_stride, line_stride = tensor
    if gate == "interleaved":
        tensor = address, group_stride, 2 * line_stride, line_stride
    elif gate and operand.pair != "n":
        tensor = *tensor, Int64(size) * (line_stride if operand.k_major else 1)
    k = problem.k >> int(operand.pair == "k") + operand.packed
    matrix = (size, k) if operand.k_major else (k, size)
    shape = (problem.groups if operand.grouped else 1, *matrix)
    box = operand.box_lines, operand.line_items, 1
    return _tensor_map(tensor, shape, box, operand.is_tail, operand.item_bytes)


def _plane_map(tensor: Any, plane: Plane, problem: Problem, v: Variant) -> TensorMap:
    """The tensor map of an output or a captured tensor. A box takes a strip of both halves."""
    size = ITEM_BYTES[plane.dtype]
    if plane.half is not None:
        tensor = *tensor, Int64(problem.n)
    shape = problem.groups if v.out_grouped else 1, problem.m, problem.n >> int(plane.bits == 4)
    box = v.turned((SLAB, v.strip))[0], v.row_bytes(plane) // size, 2
    return _tensor_map(tensor, shape, box, v.form == "ragged_m", size)


class Call(NamedTuple):
    """The host function's arguments. Tensors come as addresses.

    They come in one flat sequence, since each nested one costs host time.
    """

    a: Int64
    a_group_stride: Int64
    a_line_stride: Int64
    b: Int64
    b_group_stride: Int64
    b_line_stride: Int64
    out: Int64
    out_group_stride: Int64
    out_row_stride: Int64
    groups: Int32
    m: Int32
    n: Int32
    k: Int32
    offs: Int64
    sources: Int64
    blocks: Int32  # with none, the call only makes the DSL's runtime load the kernel
    band: Int32
    mix: Int32
    flags: Int32
    counter: Int64  # 0 asks for the static schedule
    # As `out`, the other outputs and the captured tensors. Then the address of a pair's second
    # half, and a `ScaleTensor` for each operand that has scales.
    others: Any
    scalars: Any


def call_of(flat: Sequence[Any], v: Variant) -> Call:
    """Name the host function's flat arguments."""
    first, end = len(Call._fields) - 2, len(flat) - v.graph.scalars
    return Call._make([*flat[:first], tuple(flat[first:end]), tuple(flat[end:]) or None])


def kernel_arguments(call: Call, v: Variant) -> tuple[Any, ...]:
    """The arguments of `gemm` for a call. Another tensor map fills the places of unused ones."""
    problem = Problem(call.groups, call.m, call.n, call.k, call.offs)
    numbers = iter((*call[6:9], *call.others))

    def take(count: int) -> tuple[Any, ...]:
        return tuple(itertools.islice(numbers, count))

    tensors = tuple(take(3) for _ in (*v.graph.outputs, *v.graph.captures))
    outputs, captures = tensors[: len(v.graph.outputs)], tensors[len(v.graph.outputs) :]
    a, b = call[0:3], call[3:6]
    sides = [(a, call.m, v.a, None), (b, call.n, v.b, v.graph.gate)]
    if v.has_tails:
        sides += (a, call.m, v.a.tail, None), (b, call.n, v.b.tail, None)
    made = [
        None if operand.gathered else _operand_map(tensor, size, problem, operand, gate)
        for tensor, size, operand, gate in sides
    ]
    routed, spare = (a, made[1]) if v.routed == "a" else (b, made[0])
    operand_maps = [spare if each is None else each for each in made]
    if v.pair:
        second = *take(1), *b[1:]
        operand_maps += spare, _operand_map(second, call.n, problem, v.b, v.graph.gate)
    maps = [
        _plane_map(among[plane.number], plane, problem, v)
        for among, planes in ((outputs, v.stored), (captures, v.staged))
        for plane in planes
        if not plane.half
    ]
    return (
        *operand_maps,
        *[spare] * (4 - len(operand_maps)),
        *maps,
        *[spare] * (MAX_MAPS - len(maps)),
        problem,
        Tokens(routed[0], routed[2] * v.gathered.item_bytes, call.sources),
        Order(call.band, call.mix, call.counter),
        call.flags,
        outputs,
        captures,
        call.scalars,
        tuple(ScaleTensor(*take(SCALE_ARGUMENTS)) if has else None for has in v.scaled),
    )


def _return_errors() -> None:
    """Make the driver calls traced so far return their errors, which reach Python as exceptions.

    The DSL follows each tensor map with an assertion that would abort the process.
    """
    for op in list(ir.InsertionPoint.current.block.operations):
        if op.operation.name == "cuda.result.assert_success":
            with ir.InsertionPoint(op):
                cuda.return_if_error([cuda.cast(Int32.mlir_type, op.operands[0])])
            op.operation.erase()


@cute.jit
def launch(flat: Any, stream: Any, v: Constexpr) -> None:
    """The host function: launch the GEMM."""
    call = call_of(flat, v)
    if call.blocks > 0:
        arguments = kernel_arguments(call, v)
        _return_errors()
        gemm(*arguments, v).launch(
            grid=call.blocks,
            block=v.threads,
            cluster=[v.cluster, 1, 1] if cutlass.const_expr(v.cluster > 1) else None,
            smem=v.shared_bytes,
            min_blocks_per_mp=v.resident,
            preferred_smem_carveout=100 if cutlass.const_expr(v.resident > 1) else None,
            stream=stream,
            use_pdl=True,
        )


def compile_variant(v: Variant, options: str = "") -> Any:
    """Compile the host function, with no GPU. The result takes a flat `Call` and a stream."""
    gemm.set_name_prefix("gemmtune")
    numbers = [kind(0) for kind in Call.__annotations__.values() if kind is not Any]
    others, scalars = (Int64(0),) * v.other_arguments, (Float32(0),) * v.graph.scalars
    return cute.compile(
        launch,
        (*numbers, *others, *scalars),
        cute.runtime.make_fake_stream(),
        v,
        options=f"--enable-tvm-ffi --gpu-arch sm_90a {options}",
    )
