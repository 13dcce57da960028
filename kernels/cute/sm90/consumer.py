"""What a consumer warpgroup's mainloops share: its view of the stages, and of its registers."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, cute

from gemmtune.kernels.cute.sm90 import ptx, scales
from gemmtune.kernels.cute.sm90.smem import Places, floor_div
from gemmtune.kernels.cute.variant import LINE_BYTES, MMA_K, MMA_K_BYTES, SLAB, Operand, Variant


class Consumer(NamedTuple):
    """A warpgroup, its descriptors' low words for stage 0, and where this lane frees a stage."""

    warpgroup: Int32
    tall: Int32
    wide: Int32
    empty: Int32
    scales: tuple[Int32, Int32]  # this thread's first, on the tall and the wide axis


def slab_bytes(operand: Operand) -> int:
    return SLAB * LINE_BYTES if operand.k_major else operand.block_bytes


def _descriptor(address: Int32, operand: Operand) -> Int32:
    """The low word of WGMMA's descriptor of an operand in shared memory."""
    between_blocks = 1 if operand.k_major else operand.block_bytes >> 4
    # In a cluster, the high bits of a shared address name the block.
    return ((address + operand.offset) >> 4 & 0x3FFF) + (between_blocks << 16)


def make_consumer(places: Places, warpgroup: Int32, v: Variant) -> Consumer:
    tall = places.stages + warpgroup * (0 if v.pingpong else v.slabs) * slab_bytes(v.tall)
    empty = places.empty
    if v.cluster > 1:
        empty = ptx.in_block(empty, cute.arch.lane_idx() & (v.cluster - 1))
    descriptors = _descriptor(tall, v.tall), _descriptor(places.stages, v.wide)
    return Consumer(warpgroup, *descriptors, empty, scales.own_scales(places, warpgroup, v))


def k_offset(operand: Operand, part: Any) -> Any:
    """The offset of a stage's `part`-th 32 bytes of K, in the descriptor's units of 16 bytes."""
    if operand.k_major:
        return (part >> 2) * (operand.block_bytes >> 4) + (part & 3) * (MMA_K_BYTES >> 4)
    return part * (MMA_K * LINE_BYTES >> 4)


def registers_of(slab: int, width: int, v: Variant) -> range:
    return range(slab * v.slab_registers, slab * v.slab_registers + width // 2)


def await_stage(places: Places, stage: Int32, parity: Int32, v: Variant) -> None:
    """Wait until a stage is full, and WGMMA can see what any copying warps put there."""
    ptx.wait(places.full + 8 * stage, parity)
    if v.gather:
        ptx.fence_thread_writes()


def free(me: Consumer, stage: Int32, when: Boolean, v: Variant) -> None:
    """Tell every loader in the cluster that this warp has read the stage."""
    arrive = ptx.arrive_in_cluster if v.cluster > 1 else ptx.arrive
    arrive(me.empty + 8 * stage, when & (cute.arch.lane_idx() < v.cluster))


def stage_after(done: Int32, v: Variant) -> tuple[Int32, Int32]:
    """The stage of the step that follows `done` others, and the parity to wait for there."""
    laps = floor_div(done, v.stages)
    return done - laps * v.stages, laps & 1
