"""One persistent, warp-specialised GEMM: dense, batched, ragged M and ragged K.

| Warps | Role      | Does                                                                |
|-------|-----------|---------------------------------------------------------------------|
| 0     | loader    | TMA into a ring of stages, multicast within a cluster               |
| 1     | scheduler | posts tiles, in a cluster's first block; lists the tokens to gather |
| 2-3   | copiers   | may gather tokens in the loader's place; copy FP8 operands' scales  |
| 4-11  | consumers | two warpgroups: WGMMA, the epilogue, TMA stores                     |
| 12-15 | copiers   | more of them, where two cannot keep up                              |

The warpgroups share each tile or, under ping-pong, take alternate ones, so that one stores while
the other multiplies.

The kernel may start before the stream's previous one has ended, so each warp waits for that one
before it touches global memory, but for the counter of tiles. With `Operands.settled`, the
scheduler does not wait, and the loader first fills its stages with weights.

| Barrier          | Arrivals                                     | Releases  |
|------------------|----------------------------------------------|-----------|
| posted[slot]     | the scheduler                                | all       |
| wanted           | the loader, near the end of a tile           | scheduler |
| list_full[slot]  | warp 1's copies of a list of tokens          | copiers   |
| list_empty[slot] | each copier                                  | warp 1    |
| full[stage]      | the loader, the bytes, and any copiers       | consumers |
| empty[stage]     | each warp in the cluster that read the stage | loader    |
| turn[group]      | the other warpgroup's warps, under ping-pong | consumers |
| fetched[slot]    | a consumer, and a captured strip's bytes     | consumers |
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.experimental.cuda import TensorMap

from gemmtune.kernels.cute.sm90 import block_scales, gather, lists, ptx
from gemmtune.kernels.cute.sm90.consumer import make_consumer
from gemmtune.kernels.cute.sm90.load import Source, run_loader
from gemmtune.kernels.cute.sm90.mainloop import clear_first_step, multiply, sit_out
from gemmtune.kernels.cute.sm90.schedule import Order, first_index, run_scheduler
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    Problem,
    Sink,
    Tile,
    places_from,
    receive,
    steps_of,
)
from gemmtune.kernels.cute.sm90.store import begin_tile, store_tile
from gemmtune.kernels.cute.variant import (
    RING_SLOTS,
    SETTLED,
    SLAB,
    STREAM_A,
    STREAM_B,
    STREAM_OUT,
    Variant,
)


def _init_barriers(places: Places, v: Variant) -> None:
    """Set each barrier's count of arrivals."""
    for stage in range(v.stages):
        ptx.init_barrier(places.full + 8 * stage, 1 + v.copies * v.copier_pairs * gather.THREADS)
        ptx.init_barrier(places.empty + 8 * stage, (4 if v.pingpong else 8) * v.cluster)
    for slot in range(RING_SLOTS):
        ptx.init_barrier(places.posted + 8 * slot, 1)
    ptx.init_barrier(places.wanted, 1)
    ptx.init_barrier(places.turn, 4)
    ptx.init_barrier(places.turn + 8, 4)
    for slot in range(2 * v.ahead if v.staged else 0):
        ptx.init_barrier(places.fetched + 8 * slot, 1)
    for slot in range(v.lists):
        ptx.init_barrier(places.list_full + 8 * slot, 32)
        ptx.init_barrier(places.list_empty + 8 * slot, 2 * v.copier_pairs)
    cute.arch.mbarrier_init_fence()


def _source(tensor_map: TensorMap, other: TensorMap, streaming: Any) -> Source:
    return Source(ptx.address_of(tensor_map), ptx.address_of(other), ptx.cache_policy(streaming))


def _sync_all(v: Variant) -> None:
    if v.cluster > 1:
        ptx.sync_cluster()
    else:
        cute.arch.sync_threads()


def _takes(number: Int32, tile: Tile, warpgroup: Int32, v: Variant) -> Any:
    """Whether this warpgroup computes any of the block's `number`-th tile."""
    if v.pingpong:
        return number & 1 == warpgroup
    return tile.m0 + warpgroup * (v.slabs * SLAB) < tile.m1 if v.rests else True


@cute.jit
def _run_consumer(places: Places, sink: Sink, warpgroup: Int32, v: Constexpr) -> None:
    """A consumer warpgroup's loop: multiply and store each tile that is its own."""
    me = make_consumer(places, warpgroup, v)
    acc = cute.make_rmem_tensor(v.accumulators, Float32)
    number, done, count = Int32(0), Int32(0), Int32(0)
    tile = receive(places, number)
    if const_expr(v.packed):
        block_scales.fetch(places, sink, tile, warpgroup, v)
    while tile.group >= 0:
        if _takes(number, tile, warpgroup, v):
            begin_tile(places, sink, tile, warpgroup, count, v)
            if const_expr(v.pingpong):
                ptx.wait(places.turn + 8 * warpgroup, (number - 1) >> 1 & 1)
            if const_expr(v.clears_edges):
                clear_first_step(places, me, tile, done, v)
            large = block_scales.await_fetch(places, warpgroup, v) if const_expr(v.packed) else None
            multiply(acc, (places, large), me, tile, done, v.widths, v)
            if const_expr(v.packed):
                block_scales.fetch(places, sink, receive(places, number + 1), warpgroup, v)
            count = store_tile(acc, places, sink, tile, warpgroup, count, v)
        elif const_expr(v.rests):
            sit_out(places, me, tile, done, v)
        done += steps_of(tile, v)
        number += 1
        tile = receive(places, number)
    ptx.wait_for_store_reads(0)


@cute.kernel
def gemm(
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    a_tail: GridConstant[TensorMap],
    b_other: GridConstant[TensorMap],
    map_0: GridConstant[TensorMap],
    map_1: GridConstant[TensorMap],
    map_2: GridConstant[TensorMap],
    map_3: GridConstant[TensorMap],
    problem: Problem,
    tokens: gather.Tokens,
    order: Order,
    flags: Int32,
    outputs: Any,
    captures: Any,
    scalars: Any,
    scales: Any,
    v: Constexpr,
) -> None:
    """The kernel: set up the barriers, then give each warp its role."""
    warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
    rank = cute.arch.block_idx()[0] & (v.cluster - 1)
    # The shuffle keeps the base in a register. Otherwise every step reads a special register.
    base = cute.arch.shuffle_sync(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()), 0)
    places = places_from(base, v)
    a = _source(a_map, a_tail, flags & STREAM_A != 0)
    b = _source(b_map, b_other, flags & STREAM_B != 0)
    maps = tuple(map(ptx.address_of, (map_0, map_1, map_2, map_3)))
    policy = ptx.cache_policy(flags & STREAM_OUT != 0)
    sink = Sink(maps, policy, outputs, captures, scalars, problem.n, scales[1])

    if warp == 0:
        with cute.arch.elect_one():
            ptx.prefetch_tensor_map(a.tensor_map)
            ptx.prefetch_tensor_map(b.tensor_map)
            if const_expr(v.pair):
                ptx.prefetch_tensor_map(b.other_map)
            for slot in cutlass.range_constexpr(v.maps):
                ptx.prefetch_tensor_map(maps[slot])
            _init_barriers(places, v)
    if const_expr(v.form.startswith("ragged")):
        group = 8 * cute.arch.thread_idx()[0]  # one 32-byte sector each
        ptx.prefetch(problem.offs + 4 * Int64(group), group < problem.groups)
    _sync_all(v)

    index = Int32(0)
    if (warp == 1) & (rank == 0):
        index = first_index(order, v)
    early = flags & SETTLED != 0 if const_expr(v.may_start_early) else cutlass.Boolean(False)
    if (warp > 1) | (early ^ cutlass.Boolean(True)):
        ptx.wait_for_last_kernel()
        ptx.let_next_kernel_start()

    if (warp < 4) | (warp >= 12) if const_expr(v.copier_pairs > 1) else warp < 4:
        cute.arch.setmaxregister_decrease(v.registers[0])
        if warp == 0:
            run_loader(places, a, b, problem.n, rank, early, v)
        elif (warp == 1) & (rank == 0):
            run_scheduler(places, problem, tokens.sources, order, index, v)
        if const_expr(v.gather and v.cluster > 1):  # noqa: SIM102
            if (warp == 1) & (rank > 0):
                lists.run_lister(places, tokens.sources, v)
        if const_expr(v.copies):  # noqa: SIM102
            if warp >= gather.FIRST_WARP:
                gather.run_copier(places, tokens, scales, problem.n, v)
    else:
        cute.arch.setmaxregister_increase(v.registers[1])
        _run_consumer(places, sink, (warp >> 2) - 1, v)
    if const_expr(v.cluster > 1):
        ptx.sync_cluster()  # a block's shared memory must outlive its peer's last arrival
