"""The compiled host function: builds the tensor maps, then launches."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from gemmtune.kernels.cute.device.gemm import THREADS, gemm, reset_counter
from gemmtune.kernels.cute.device.schedule import Order
from gemmtune.kernels.cute.device.shared import RAGGED_LINES, Problem
from gemmtune.kernels.cute.variant import SLAB, Operand, Variant

_SWIZZLES = {64: TensorMapSwizzle.s128b, 32: TensorMapSwizzle.s64b, 16: TensorMapSwizzle.s32b}
_ANY_INDEX = 0x7FFF0000


def _tensor_map(
    tensor: tuple[Int64, Int64, Int64], shape: tuple[Any, ...], box: tuple[int, int], ragged: bool
) -> TensorMap:
    """`tensor` is (address, group stride, line stride); `shape` is (groups, lines, columns)."""
    groups, lines, columns = shape
    group_stride, line_stride = (stride >> 3 for stride in tensor[1:])  # in units of 16 bytes
    if ragged:
        sizes = [columns, RAGGED_LINES, _ANY_INDEX, _ANY_INDEX]
        strides = [line_stride, line_stride, (1 << 30) - line_stride]
    else:
        sizes, strides = [columns, lines, groups], [line_stride, group_stride]
    return create_tensor_map_tiled(
        tensor[0],
        cutlass.Uint16,
        [Int64(size) for size in sizes],
        strides,
        [box[1], box[0], 1, 1][: len(sizes)],
        swizzle=_SWIZZLES[box[1]],
        l2_promotion=TensorMapL2Promotion.l2_256b,
    )


def _operand_map(tensor: Any, size: Int32, problem: Problem, operand: Operand) -> TensorMap:
    matrix = (size, problem.k) if operand.k_major else (problem.k, size)
    shape = (problem.groups if operand.grouped else 1, *matrix)
    return _tensor_map(tensor, shape, (operand.box_lines, SLAB), operand.ragged)


def _output_map(address: Int64, row_stride: Int64, problem: Problem, v: Variant) -> TensorMap:
    tensor = address, row_stride * Int64(problem.m), row_stride
    shape = problem.groups if v.out_grouped else 1, problem.m, problem.n
    return _tensor_map(tensor, shape, v.out_box, v.form == "ragged_m" or v.trim > 0)


class Call(NamedTuple):
    """The host function's arguments. Tensors come as addresses."""

    a: Int64
    a_group_stride: Int64
    a_line_stride: Int64
    b: Int64
    b_group_stride: Int64
    b_line_stride: Int64
    first_out: Int64
    last_out: Int64
    out_row_stride: Int64
    groups: Int32
    m: Int32
    n: Int32
    k: Int32
    offs: Int64
    counter: Int64
    blocks: Int32  # with none, the call only makes the DSL's runtime load the kernel
    band: Int32
    mix: Int32
    streaming: Int32
    captures: Any
    scalars: Any


def kernel_arguments(call: Call, v: Variant) -> tuple[Any, ...]:
    problem = Problem(call.groups, call.m, call.n, call.k, call.offs)
    outs = (call.first_out, call.last_out)[: len(v.graph.outputs)]
    out_maps = [_output_map(out, call.out_row_stride, problem, v) for out in outs]
    return (
        _operand_map(call[0:3], call.m, problem, v.a),
        _operand_map(call[3:6], call.n, problem, v.b),
        out_maps[0],
        out_maps[-1],
        problem,
        Order(call.band, call.mix, call.counter),
        call.streaming,
        call.captures,
        call.scalars,
    )


@cute.jit
def launch(call: Call, stream: Any, v: Constexpr) -> None:
    if call.blocks > 0:
        if call.counter != 0:
            reset_counter(call.counter).launch(grid=1, block=1, stream=stream)
        gemm(*kernel_arguments(call, v), v).launch(
            grid=call.blocks,
            block=THREADS,
            cluster=[v.cluster, 1, 1] if cutlass.const_expr(v.cluster > 1) else None,
            smem=v.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )


def compile_variant(v: Variant, options: str = "") -> Any:
    """Needs no GPU. The result takes a `Call`, as a plain tuple, and a stream."""
    gemm.set_name_prefix("gemmtune")
    numbers = [kind(0) for kind in Call.__annotations__.values() if kind is not Any]
    captures, scalars = (Int64(0),) * 4 * len(v.graph.captures), (Float32(0),) * v.graph.scalars
    return cute.compile(
        launch,
        Call(*numbers, captures or None, scalars or None),
        cute.runtime.make_fake_stream(),
        v,
        options=f"--enable-tvm-ffi --gpu-arch sm_90a {options}",
    )
