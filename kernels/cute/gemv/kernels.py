"""The two kernels. In both, a block's warps share the K of a tile, and add up in a fixed order.

`up` takes a tile of one live expert at a time, and stores its members' activations: the n-th live
expert's, for token t, in row `n * tokens + t`. `down` takes a tile of the result, and runs through
all the live experts. It reads everything but the activations while `up` still runs.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from gemmtune.kernels.cute.gemv import choices as routing
from gemmtune.kernels.cute.gemv.choices import is_member, live_expert, own_tokens
from gemmtune.kernels.cute.gemv.product import Inputs, Row, add_step, load_step, row_at, rows_at
from gemmtune.kernels.cute.gemv.variant import LATE, MOST_TOKENS, SUMS_BYTES, Variant
from gemmtune.kernels.cute.sm90 import formats, ptx
from gemmtune.kernels.cute.sm90.pointwise import OPS
from gemmtune.kernels.cute.sm90.smem import floor_div


class Call(NamedTuple):
    """Either kernel's arguments. Tensors come as addresses, or 0."""

    inputs: Int64
    outputs: Int64
    ids: Int64
    bias: Int64
    values: Int64
    scales: Int64
    second: Int64  # for `up`, a pair's other values; for `down`, the routing weights
    second_scales: Int64
    stride: Int64  # the bytes between tokens, in `up`'s inputs or `down`'s outputs
    tokens: Int32
    flags: Int32


def _begin(call: Call, scalars: Any, v: Variant) -> tuple[Int32, Int32, Int32]:
    """The warp, the block's shared memory, and the warp's place there for its inputs."""
    for argument in (*call, *(scalars or ())):
        ptx.asm("// $0", argument)  # DSL 4.9 would drop one that is unused
    warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 128).toint())
    return warp, shared, shared + v.inputs_offset + warp * (MOST_TOKENS * v.token_bytes)


def _own_row(tile: Int32, v: Variant) -> Int32:
    """The first of this lane's two rows of the weights."""
    return (tile * v.columns + (cute.arch.lane_idx() >> 2)) << int(v.gate == "interleaved")


def _places(call: Call, expert: Int32, row: Int32, v: Variant) -> list[Row]:
    if v.paired:
        halves = (call.values, call.scales), (call.second, call.second_scales)
        return [row_at(*half, expert, row, v) for half in halves]
    return rows_at(call.values, call.scales, expert, row, v)


def _biases(call: Call, expert: Int32, row: Int32, when: Boolean, v: Variant) -> list[Any]:
    """The bias of each of the lane's rows, or zeros where `when` is false."""
    if not v.biased:
        return [Float32(0)] * 2
    first = call.bias + 2 * (Int64(expert) * (v.weights.n << v.paired) + Int64(row))
    words = [ptx.load_global(first + 2 * distance, when, 16) for distance in (0, v.apart)]
    return [formats.widen(word, v.input_dtype if v.graph else v.output_dtype) for word in words]


def _share(sums: Any, shared: Int32, warp: Int32) -> None:
    """Put this warp's sums in shared memory, and wait for the others'."""
    own = shared + warp * SUMS_BYTES + 16 * cute.arch.lane_idx()
    ptx.asm("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", own, *(sums[i] for i in range(4)))
    cute.arch.sync_threads()


def _totals(shared: Int32, v: Variant) -> list[Float32]:
    own = shared + 16 * cute.arch.lane_idx()
    words = [ptx.load_words(own + warp * SUMS_BYTES) for warp in range(v.warps)]
    parts = [[formats.float_of(word) for word in each] for each in zip(*words, strict=True)]
    return [sum(each[1:], each[0]) for each in parts]


def _activated(halves: list[Float32], biases: list[Any], scalars: Any, v: Variant) -> Float32:
    """The graph's value, from the product and the bias of each half."""
    assert v.graph is not None
    values: list[Any] = []
    for node in v.graph.nodes:
        args = [values[arg] for arg in node.args]
        if node.op in ("acc", "capture"):
            values.append((halves if node.op == "acc" else biases)[node.half or 0])
        elif node.op in ("scalar", "constant"):
            values.append(scalars[node.index] if node.op == "scalar" else Float32(node.value))
        elif node.op == "cast":
            values.append(formats.widen(formats.narrow(args[0], str(node.dtype)), str(node.dtype)))
        else:
            values.append(OPS[node.op](*args))
    return values[v.graph.outputs[0].node]


def _store(row: Int64, tile: Int32, values: list[Float32], when: Boolean, v: Variant) -> None:
    """Store this lane's one or two columns of a tile, in the row at this address."""
    own = row + 2 * Int64(tile * v.columns + (cute.arch.lane_idx() >> 2))
    for half, value in enumerate(values):
        ptx.store_global(own + 16 * half, formats.narrow(value, v.output_dtype), when, 16)


def _store_activations(
    call: Call, at: tuple, totals: list[Float32], biases: list[Any], scalars: Any, v: Variant
) -> None:
    number, tile, members = at
    for own, token in enumerate(own_tokens()):
        products = totals[own::2]
        parts = [slice(2)] if v.gate else [slice(1), slice(1, 2)]
        values = [_activated(products[part], biases[part], scalars, v) for part in parts]
        row = call.outputs + Int64(number * call.tokens + token) * (2 * v.width)
        _store(row, tile, values, is_member(members, token), v)


def _assign(sums: Any, values: list[Float32]) -> None:
    for i, value in enumerate(values):
        sums[i] = value


@cute.kernel
def up(call: Call, scalars: Any, v: Constexpr) -> None:
    warp, shared, own_shared = _begin(call, scalars, v)
    inputs = Inputs(call.inputs, call.stride, own_shared)
    policy = ptx.cache_policy(Boolean(True))
    sums = cute.make_rmem_tensor(4, Float32)
    ptx.wait_for_last_kernel()
    if call.flags & LATE == 0:
        ptx.let_next_kernel_start()
    choices = routing.read_choices(call.ids, call.tokens, v)
    unit, turn = Int32(cute.arch.block_idx()[0]), Int32(0)
    while unit < choices.live * v.tiles:
        number = floor_div(unit, v.tiles)
        tile = unit - number * v.tiles
        expert, members = live_expert(choices, number)
        row = _own_row(tile, v)
        places = _places(call, expert, row, v)
        biases = _biases(call, expert, row, warp == v.warps - 1, v)
        _assign(sums, [Float32(0)] * 4)
        for k in cutlass.range(warp * v.step_k, v.weights.k, v.warps * v.step_k, unroll=1):
            step = load_step(places, k, policy, v)
            _assign(sums, add_step([sums[i] for i in range(4)], step, inputs, members, k, v))
        # The sets take turns, so that the others may go on while one warp finishes this tile.
        partial = shared + turn * (v.warps * SUMS_BYTES)
        _share(sums, partial, warp)
        if warp == v.warps - 1:
            at = number, tile, members
            _store_activations(call, at, _totals(partial, v), biases, scalars, v)
        unit, turn = unit + cute.arch.grid_dim()[0], turn ^ 1


def _add_weighted(sums: Any, terms: list[Float32], weights: list[Float32], members: Int32) -> None:
    for i, term in enumerate(terms):
        added = ptx.fma(term, weights[i % 2], sums[i])
        sums[i] = OPS["where"](is_member(members, own_tokens()[i % 2]), added, sums[i])


def _store_result(call: Call, tile: Int32, totals: list[Float32], v: Variant) -> None:
    for own, token in enumerate(own_tokens()):
        row = call.outputs + Int64(token) * call.stride
        _store(row, tile, totals[own::2], token < call.tokens, v)


@cute.kernel
def down(call: Call, scalars: Any, v: Constexpr) -> None:
    warp, shared, own_shared = _begin(call, scalars, v)
    policy = ptx.cache_policy(Boolean(True))
    tile, row_bytes = Int32(cute.arch.block_idx()[0]), Int64(2 * v.weights.k)
    weights = routing.read_routing_weights(call.second, call.tokens, v)
    choices = routing.read_choices(call.ids, call.tokens, v)
    row, sums = _own_row(tile, v), cute.make_rmem_tensor(4, Float32)
    _assign(sums, [Float32(0)] * 4)
    for item in cutlass.range(warp, choices.live * v.steps, v.warps, unroll=1):
        number = floor_div(item, v.steps)
        k = (item - number * v.steps) * v.step_k
        expert, members = live_expert(choices, number)
        step = load_step(_places(call, expert, row, v), k, policy, v)
        low, high = _biases(call, expert, row, k == 0, v)
        factors = routing.weights_for(choices, weights, expert)
        if item == warp:
            ptx.wait_for_last_kernel()
        first = call.inputs + Int64(number * call.tokens) * row_bytes
        inputs = Inputs(first, row_bytes, own_shared)
        terms = add_step([low, low, high, high], step, inputs, members, k, v)
        _add_weighted(sums, terms, factors, members)
    ptx.wait_for_last_kernel()
    ptx.let_next_kernel_start()
    _share(sums, shared, warp)
    if warp == 0:
        _store_result(call, tile, _totals(shared, v), v)


@cute.jit
def _launch(call: Call, scalars: Any, stream: Any, v: Constexpr) -> None:
    (up if cutlass.const_expr(v.graph is not None) else down)(call, scalars, v).launch(
        grid=call.tokens,  # a constant would be compiled into the kernel
        block=32 * v.warps,
        smem=v.shared_bytes,
        min_blocks_per_mp=v.blocks_per_sm,
        preferred_smem_carveout=0,  # or the DSL would ask a GPU
        stream=stream,
    )


def compile_variant(v: Variant, options: str) -> None:
    """Compile a kernel, with no GPU. Only its cubin is used, so its launch here is never run."""
    for kernel in (up, down):
        kernel.set_name_prefix("gemmtune_gemv")
    call = Call._make(kind(0) for kind in Call.__annotations__.values())
    scalars, stream = (Float32(0),) * v.scalars or None, cute.runtime.make_fake_stream()
    cute.compile(_launch, call, scalars, stream, v, options=f"--gpu-arch sm_90a {options}")
