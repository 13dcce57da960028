"""Predicts the time of tiled GEMMs on Hopper, many configs at once, well enough to rank them.

The tensor cores, L2, device memory and the card's power each set a least time. They overlap, but
not perfectly, so they combine as a norm that lies a little above their maximum.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.epilogue import WHOLE, Epilogue
from gemmtune.core.hardware import LEAST_LAUNCH_US, reached_peak, relative_speed
from gemmtune.core.problem import Load, Site, flops, least_bytes
from gemmtune.core.results import Config
from gemmtune.core.target import H100, Device
from gemmtune.kernels.crowding import COLLAPSE, HELD_SMS

Vector = NDArray[np.float64]

_H200_BANDWIDTH = 1.43  # as a multiple of the H100's
_LONG_ROW_BYTES = 8192
_GATHERING_STAGES = 4  # with fewer, gathered rows arrive late


class Rates(NamedTuple):
    """The model's constants. The defaults are guesses, from which `gemmtune search fit` starts."""

    launch_us: float = 4.0
    counter_us: float = 1.0  # more, where blocks take their tiles from a counter
    finish_us: float = 4.0  # the second kernel of a split K
    pass_us: float = 4.0  # the launch of one that copies tokens to their rows
    norm: float = 4.0
    # A multiprocessor.
    flops_per_us: float = 6.6e6
    issue_columns: float = 10.0  # each WGMMA takes as long as this many more columns would
    filling: float = 32.0  # a line that enters shared memory takes as long as this many results
    unspecialised: float = 0.05  # the mainloop's loss where the same warps also load
    pointer_loads: float = 0.15  # and its further loss with no TMA
    step_us: float = 0.02  # for each `block_k`, where the same warps also load
    tile_us: float = 0.1
    sorting_us: float = 0.3  # more, where the groups are visited by size
    refill_us: float = 1.5  # where a tile's loads begin only after the last one's stores
    stored_per_us: float = 5e4  # elements
    strip_us: float = 0.02  # for each strip that a warpgroup hands to TMA
    plain_stores: float = 1.0  # how much longer they take with no TMA
    stalled_stores: float = 0.5  # and where the same warps also load
    ops_per_us: float = 1.5e5  # of an epilogue
    captured_per_us: float = 2e4  # elements of a whole captured tensor
    stalled_captures: float = 0.5  # how much longer they take where the same warps also load
    pingpong_exposed: float = 0.1  # the share of the epilogue during which the tensor cores idle
    resident_exposed: float = 0.4
    crowded_exposed: float = 0.2  # more, where accumulators leave few registers for captured strips
    shallow_exposed: float = 0.2  # where those strips are fetched late
    short_exposed: float = 0.1  # and where a strip's rows are a part of a line
    spilling: float = 1.0
    # Adding each period of an FP8 product to the fp32 total, as losses of the mainloop.
    swapped_promotion: float = 0.4  # where each register has a scale of its own
    unspecialised_promotion: float = 0.5  # where no other warpgroup multiplies meanwhile
    period_us: float = 0.25  # the least that a warpgroup takes for a slab's period, however narrow
    promotion_stalls: float = 0.08  # and the loss of bandwidth, where its loads wait meanwhile
    # Decoding 4-bit weights, which takes the CUDA cores about 3 instructions for each.
    decoded_per_us: float = 7e4
    unspecialised_decoding: float = 1.5  # how much longer it takes where the same warps also load
    staged_decoding: float = 1.1  # where the result passes through shared memory
    pointer_decoding: float = 0.8  # and with no TMA
    lone_decoding: float = 0.2  # and where a multiprocessor has only one block
    decoding_exposed: float = 0.4  # the share of it during which the tensor cores idle
    # Balance, in tiles that the last multiprocessor runs on for.
    balanced_tail: float = 0.4
    dealt_tail: float = 0.3
    solo_tail: float = 0.1
    last_wave: float = 1.0
    # Memory.
    l2_bytes_per_us: float = 5.5e4  # for one multiprocessor
    multicast: float = 0.1  # what a block pays for a byte that its peer fetches
    absent: float = 4.0  # a byte past a tensor's end, which TMA fills with zeros, in real ones
    absent_multicast: float = 2.0  # how much more in a cluster
    gathered: float = 0.3  # how much more a byte costs that warps copy beside TMA
    gathered_filling: float = 1.0  # and how much longer it holds shared memory
    lone_copiers: float = 1.0  # more, where one pair of warps copies rows along M
    gathered_loss: float = 0.05  # what those warps cost the mainloop, for each stage that it lacks
    gathered_multicast: float = 0.05  # and where a cluster splits a group's rows
    latency_us: float = 0.6
    pointer_latency: float = 0.3  # how much more with no TMA
    bytes_per_us: float = 3.1e6
    written: float = 1.1  # a written byte, in read ones
    l2_bytes: float = 3e7
    stray_misses: float = 0.03  # of the bytes that should have been found in L2
    drift_misses: float = 0.1  # more, where uneven tiles are dealt out in turn
    unspecialised_drift_misses: float = 0.05
    streamed_misses: float = 0.2  # of streamed bytes that are needed again
    streamed_drift_misses: float = 0.2
    streamed_relief: float = 1.0  # how much rarer other misses then are
    streamed_out_relief: float = 0.3
    streamed_loss: float = 0.02  # of bandwidth, where the weights' rows are long
    dirty_bytes: float = 1e7  # that unstreamed reads push out of L2
    # Power, as the work that the card's whole allowance does in 1 us.
    powered_flops: float = 1.2e9
    powered_l2_bytes: float = 3e7
    powered_bytes: float = 8e6
    powered_columns: float = 30.0  # reading WGMMA's tall operand costs as much as this many


RATES = Rates(**json.loads(Path(__file__).with_name("rates.json").read_bytes()))


class Tiling(NamedTuple):
    """How a kernel covers the product. Each field is a number or, once stacked, a vector."""

    block_m: Any
    block_n: Any
    block_k: Any
    stages: Any
    mma_width: Any  # WGMMA's N
    band: Any
    balanced: Any  # tiles go to whichever block is free
    specialised: Any = False  # some warps only load
    pingpong: Any = False
    prefetches: Any = True  # a tile's loads overlap the last one's epilogue
    tma_load: Any = True
    tma_store: Any = True
    spills: Any = False
    crowding: Any = 0  # accumulators past 128 a thread, in 64s, times the captured planes
    shallow: Any = False  # captured strips are fetched only two steps early
    shortness: Any = 0  # how many times a strip's row must double to fill a line of 128 bytes
    strips: Any = 0  # that are stored, for each element of the product
    row_step: Any = 0  # rows are computed in multiples of this; by default, of `block_m`
    k_step: Any = 0  # likewise
    cluster_m: Any = 1
    cluster_n: Any = 1
    rounds: Any = 0  # of persistent blocks, each of which fills its pipeline anew
    resident: Any = 1  # blocks on a multiprocessor
    split_k: Any = 1
    mix: Any = 1  # groups whose tiles take turns
    stream_b: Any = False
    stream_out: Any = False
    sorts: Any = False
    swapped: Any = False  # the rows lie along WGMMA's N
    gathers: Any = False  # it reads a site's tokens itself, with no pass that copies them to rows
    copier_pairs: Any = 1  # of warps, that do so beside TMA


def stacked(tilings: Sequence[Tiling]) -> Tiling:
    """Several tilings as one, whose fields are vectors."""
    return Tiling(*np.array(tilings, np.float64).reshape(-1, len(Tiling._fields)).T.copy())


def floor_us(site: Site, load: Load, device: Device) -> float:
    """A time that no kernel beats, or 0 for a user's kernel or a device that is not measured."""
    peak = reached_peak(device, site.dtype)
    if peak is None or site.call:
        return 0.0
    m, n, _ = site.sizes(load.live_rows)
    out_bytes = _batch(site) * m * n * ITEM_BYTES[site.product_dtype]
    unwritten_bytes = min(out_bytes, 3e7)  # still in L2 at the end
    memory_us = (_least_bytes(site, load) - unwritten_bytes) / peak.bytes_per_us
    return LEAST_LAUNCH_US + max(flops(site, load) / peak.flops_per_us, memory_us)


class _Cover(NamedTuple):
    """The work that a tiling really does, with its padding."""

    tiles_m: Vector
    tiles: Vector
    steps: Vector  # of `block_k`, in all tiles
    rows: Vector
    columns: Vector
    depth: Vector  # summed over a batch, or over ragged groups
    a_bytes: Vector  # that reach shared memory
    b_bytes: Vector
    absent_bytes: Vector  # that TMA fills with zeros


def predict_us(site: Site, load: Load, t: Tiling, device: Device, r: Rates = RATES) -> Vector:
    """The predicted time of each of the stacked tilings `t`, at one load.

    If every rate is a column of values, as in a fit, the result has a row for each.
    """
    c = _cover(site, load, t)
    refilling = np.minimum((t.rounds > 1) * t.rounds * t.resident * device.sms / c.tiles, 1)
    t = t._replace(prefetches=t.prefetches * (1 - refilling))
    width = np.minimum(
        t.mma_width, np.where(t.row_step * t.swapped > 0, c.rows / c.tiles_m, np.inf)
    )
    work = 2 * c.rows * c.columns * c.depth / relative_speed(device.arch, site.dtype)
    core_us = _core_us(site, load, t, c, work, width, r)

    l2_bytes = c.a_bytes / t.cluster_n + c.b_bytes / t.cluster_m
    fed_bytes = c.a_bytes + c.b_bytes
    slow_bytes = c.absent_bytes * (r.absent + r.absent_multicast * (t.cluster_m * t.cluster_n > 1))
    routed_bytes = c.b_bytes if site.routed == "b" else c.a_bytes
    slow_bytes += routed_bytes * _copied_share(site, load, t, c) * r.gathered
    feed_us = (l2_bytes + r.multicast * (fed_bytes - l2_bytes) + slow_bytes) / r.l2_bytes_per_us
    resident = np.clip(c.tiles / device.sms, 1, t.resident)
    waiting_us = c.steps * r.latency_us / ((t.stages - 1) * resident)
    waiting_us *= 1 + r.pointer_latency * (1 - t.tma_load)

    uneven = (t.row_step > 0) * site.ragged + (site.form == "ragged_k") > 0
    moved_bytes = _moved_bytes(site, load, t, c, l2_bytes, uneven, device, r)
    bandwidth = _bandwidth(device, r)
    if site.dtype == E4M3:
        bandwidth = bandwidth / (1 + r.promotion_stalls * (1 - t.specialised))
    power_us = work * (1 + r.powered_columns / width) / r.powered_flops
    power_us += l2_bytes / r.powered_l2_bytes + moved_bytes / r.powered_bytes

    # The last wave leaves multiprocessors idle, and so do uneven tiles that are dealt out in turn.
    waves = c.tiles / device.sms
    tail = r.balanced_tail + (1 - t.balanced) * (1 - t.sorts) * r.dealt_tail * waves**0.25
    spread = np.where(uneven & (waves > 1), waves + tail, np.ceil(waves)) / c.tiles
    bounds = [us * spread for us in (core_us, feed_us, waiting_us)]
    # Nor can the few multiprocessors of a short last wave use all of the memory's bandwidth.
    memory_us, slots = moved_bytes / bandwidth, device.sms * t.resident
    lone_us = np.maximum(np.maximum(core_us, feed_us), waiting_us * resident) / c.tiles
    earlier = (np.ceil(c.tiles / slots) - 1) * slots / c.tiles
    memory_us = np.maximum(memory_us, earlier * memory_us + r.last_wave * lone_us)
    bounds += [memory_us, power_us * H100.sms / device.sms]
    norm = 1 + r.norm
    most_us = functools.reduce(np.maximum, bounds)
    busy_us = most_us * sum((us / most_us) ** norm for us in bounds) ** (1 / norm)
    solo_us = r.solo_tail * (feed_us + waiting_us) / c.tiles
    launches_us = r.launch_us + r.counter_us * t.balanced * t.specialised
    launches_us += r.finish_us * (t.split_k > 1)
    if site.top_k:
        pass_us = _pass_us(site, load, device, r) * (0.5 if site.shares_pass else 1)
        launches_us += (1 - t.gathers) * pass_us
    return launches_us + busy_us + solo_us


def _pass_us(site: Site, load: Load, device: Device, r: Rates) -> float:
    """The time of the pass that copies a site's tokens to their rows."""
    rows_bytes = load.live_rows * site.token_width * ITEM_BYTES[site.a_dtype]
    return r.pass_us + rows_bytes / _bandwidth(device, r)


def _bandwidth(device: Device, r: Rates) -> float:
    return r.bytes_per_us * (_H200_BANDWIDTH if "H200" in device.name else 1)


def shared_us(site: Site, load: Load, config: Config, device: Device) -> float:
    """The part of a candidate's measured time that another GEMM pays: half of a shared pass."""
    if not site.shares_pass or config.get("gather") or not device.is_hopper:
        return 0.0
    return _pass_us(site, load, device, RATES) / 2


def crowded_us(site: Site, load: Load, t: Tiling, device: Device, alone_us: Vector) -> Vector:
    """The predicted times beside a collective, of tilings that take `alone_us` on an idle card."""
    rest = dataclasses.replace(device, sms=max(device.sms - HELD_SMS, 1))
    # A block that finds no room starts only when another has ended, and still has all its tiles.
    waits = (t.balanced == 0) & (_cover(site, load, t).tiles > rest.sms * t.resident)
    return np.where(waits, COLLAPSE * alone_us, predict_us(site, load, t, rest))


def _batch(site: Site) -> int:
    """How many matrices the output has."""
    return site.groups if site.form in ("batched", "ragged_k") else 1


def _cover(site: Site, load: Load, t: Tiling) -> _Cover:
    """The tiles, padded sizes and loaded bytes of each tiling at this load."""
    m, n, k = site.sizes(load.live_rows)

    def covered(axis: str, size: int, steps: Vector) -> Vector:
        if site.form != f"ragged_{axis}":
            return steps * np.ceil(size / steps)
        distinct, places = np.unique(steps, return_inverse=True)
        return np.array([_padded(load, int(step)) for step in distinct], np.float64)[places]

    tiles_m = covered("m", m, t.block_m * t.cluster_m) / t.block_m
    tiles_n = covered("n", n, t.block_n * t.cluster_n) / t.block_n
    rows = covered("m", m, np.where(t.row_step > 0, t.row_step, t.block_m * t.cluster_m))
    depth = covered("k", k, np.where(t.k_step > 0, t.k_step, t.block_k * t.split_k))
    depth *= 1 if site.ragged else _batch(site)
    columns = tiles_n * t.block_n
    a_line, b_line = depth * ITEM_BYTES[site.a_dtype], depth * site.b_value_bytes
    tiles = _batch(site) * tiles_m * tiles_n * t.split_k
    a_bytes = rows * tiles_n * a_line
    b_bytes = n * tiles_m * b_line
    a_absent = (site.form != "ragged_m") * (-m % t.block_m) * tiles_n * a_line
    absent_bytes = t.tma_load * (a_absent + (-n % t.block_n) * tiles_m * b_line)
    steps = tiles_m * tiles_n * depth / t.block_k
    return _Cover(tiles_m, tiles, steps, rows, columns, depth, a_bytes, b_bytes, absent_bytes)


def _copied_share(site: Site, load: Load, t: Tiling, c: _Cover) -> Vector:
    """The share of the routed operand's lines that warps copy beside TMA. They skip padding."""
    return t.gathers * t.specialised * (load.live_rows / c.rows if site.form == "ragged_m" else 1)


def _core_us(
    site: Site, load: Load, t: Tiling, c: _Cover, work: Vector, width: Vector, r: Rates
) -> Vector:
    """The time spent on arithmetic and the epilogue, summed over all multiprocessors."""
    # Shared memory must feed each WGMMA its 64 rows and its width, which a narrow one cannot hide.
    # The same port takes in the tile's lines.
    a_lines, b_lines = 1 / t.block_n, c.tiles_m / c.rows  # for each result
    copies = _copied_share(site, load, t, c)
    is_lone = (t.copier_pairs == 1) * (site.form == "ragged_m")
    holding = r.gathered_filling + r.lone_copiers * is_lone
    lines = a_lines + b_lines + holding * copies * (a_lines, b_lines)[site.routed == "b"]
    feeding = np.maximum(1 + r.issue_columns / width, 0.5 + 32 / width + r.filling * lines)
    loss = 1 + r.unspecialised * (1 - t.specialised) + r.pointer_loads * (1 - t.tma_load)
    if site.form == "ragged_m":
        lacking = np.maximum(_GATHERING_STAGES - t.stages, 0)
        loss += copies * (r.gathered_loss * lacking + r.gathered_multicast * (t.cluster_m > 1))
    if site.dtype == E4M3:
        by_row = site.a_scaling is not None and site.a_scaling.outer < WHOLE
        loss += r.swapped_promotion * t.swapped * by_row
        loss += r.unspecialised_promotion * (1 - t.specialised)
    mma_us = work * feeding * loss / r.flops_per_us + c.steps * r.step_us * (1 - t.specialised)
    if site.dtype == E4M3:
        slabs = np.where(t.swapped, t.block_n, t.block_m) / 64 / (2 - t.pingpong)
        periods = c.steps * t.block_k / 128 * slabs * t.specialised
        mma_us = np.maximum(mma_us, periods * r.period_us)
    if site.packed:
        decoding_us = _decoding_us(site, t, c, r)
        mma_us = np.maximum(mma_us + r.decoding_exposed * decoding_us, decoding_us)

    graph = site.graph
    slowness = 1 + r.plain_stores * (1 - t.tma_store) + r.stalled_stores * (1 - t.specialised)
    stores, ops = _per_element(graph)
    element_us = slowness * stores / r.stored_per_us + ops / r.ops_per_us + t.strips * r.strip_us
    wholes = sum(1 + bool(each.halves) for each in graph.captures if each.extent == "full")
    element_us += wholes * (1 + r.stalled_captures * (1 - t.specialised)) / r.captured_per_us
    epilogue_us = _batch(site) * c.rows * c.columns * t.split_k * element_us
    exposed = np.where(t.resident > 1, r.resident_exposed, 1.0)
    gaps_us = c.tiles * (
        r.tile_us + r.sorting_us * t.sorts + r.refill_us * (1 - t.prefetches) * exposed
    )
    exposed = np.where(t.pingpong, r.pingpong_exposed, exposed)
    exposed += r.crowded_exposed * t.crowding**2 + r.shallow_exposed * t.shallow
    exposed += r.short_exposed * t.shortness
    busy_us = np.maximum(mma_us + exposed * epilogue_us, epilogue_us)
    return (busy_us + gaps_us) * (1 + r.spilling * t.spills)


def _decoding_us(site: Site, t: Tiling, c: _Cover, r: Rates) -> Vector:
    """The time spent on 4-bit weights, which each tile of rows decodes afresh."""
    in_registers = t.swapped * (site.b_major == "k")
    slowness = 1 + r.unspecialised_decoding * (1 - t.specialised)
    slowness += r.staged_decoding * (1 - in_registers) + r.pointer_decoding * (1 - t.tma_load)
    slowness += r.lone_decoding * (t.resident == 1)
    return c.tiles_m * c.columns * c.depth * slowness / r.decoded_per_us


@functools.lru_cache(maxsize=256)
def _per_element(graph: Epilogue) -> tuple[float, float]:
    """The epilogue's stores and ops for each element of the product."""
    if graph.plain:
        return len(graph.outputs), len(graph.nodes) - 1
    share = 0.5 if graph.gate else 1.0
    stores = sum(len(output.nodes) / math.prod(output.grain) for output in graph.outputs)
    pairs = zip(graph.nodes, graph.grains, strict=True)
    ops = sum(1 / math.prod(node.source or grain) for node, grain in pairs if node.args)
    return share * stores, share * ops


def _moved_bytes(
    site: Site,
    load: Load,
    t: Tiling,
    c: _Cover,
    l2_bytes: Vector,
    uneven: Vector,
    device: Device,
    r: Rates,
) -> Vector:
    """The traffic to device memory: each tensor once, and again wherever L2 has lost it."""
    a_item, b_item = ITEM_BYTES[site.a_dtype], site.b_value_bytes
    out_item, least = ITEM_BYTES[site.product_dtype], _least_bytes(site, load)
    m, n, k = site.sizes(load.live_rows)
    out_bytes = _batch(site) * m * n * out_item * _per_element(site.graph)[0]
    a_once = m * k * a_item * (site.groups if site.form == "batched" else 1)
    b_once = max(min(least - out_bytes - a_once, n * k * b_item * site.groups), 1)
    partial_bytes = np.where(t.split_k > 1, 4 * _batch(site) * m * n * t.split_k, 0)

    # The blocks in flight cover a patch of a typical group's output.
    m, n, k = site.sizes(_typical_rows(load))
    tiles_m, tiles_n = np.ceil(m / t.block_m), np.ceil(n / t.block_n)
    blocks = device.sms * t.resident / t.mix
    across = np.clip(blocks / np.minimum(t.band * t.cluster_m, tiles_m), 1, tiles_n)
    down = np.clip(blocks / across, 1, tiles_m)
    a_line, b_line = k * a_item * t.mix, k * b_item * t.mix
    a_patch = down * t.block_m * a_line
    out_patch = device.sms * t.block_m * t.block_n * out_item * (1 - t.stream_out)

    def lost(passing_bytes: Vector) -> Vector:
        return 1 / (1 + (r.l2_bytes / passing_bytes) ** 2)

    kept = 1 / (1 + t.stream_b * (r.streamed_relief + r.streamed_out_relief * t.stream_out))
    a_lost = lost(a_patch + kept * across * t.block_n * b_line + out_patch)
    b_lost = lost(a_patch + n * b_line + out_patch * tiles_n / across)
    again = a_once * (tiles_n / across - 1) * a_lost + b_once * (tiles_m / down - 1) * b_lost

    a_shared = np.maximum(c.a_bytes / t.cluster_n - a_once, 0)
    b_shared = np.maximum(c.b_bytes / t.cluster_m - b_once, 0)
    drift = np.where(t.specialised, r.drift_misses, r.unspecialised_drift_misses)
    stray = r.stray_misses + drift * uneven * (1 - t.balanced)
    again += stray * (a_shared + b_shared) * kept * lost(a_patch + n * b_line + r.l2_bytes)
    again += (
        t.stream_b
        * (r.streamed_misses + r.streamed_drift_misses * uneven * (1 - t.balanced))
        * b_shared
        * lost(a_patch + across * t.block_n * b_line + out_patch)
    )
    unstreamed = least - t.stream_b * b_once - t.stream_out * out_bytes
    dirty = r.dirty_bytes * lost(unstreamed + 1.0)
    streamed = r.streamed_loss * t.stream_b * b_once * min(k * b_item / _LONG_ROW_BYTES, 1)
    return least + (r.written - 1) * out_bytes + partial_bytes + again + dirty + streamed


_least_bytes = functools.lru_cache(maxsize=256)(least_bytes)


@functools.lru_cache(maxsize=4096)
def _padded(load: Load, step: int) -> int:
    """The rows of all groups, each rounded up to this step."""
    return int(step * (-(-np.array(load.sizes) // step)).sum())


@functools.lru_cache(maxsize=256)
def _typical_rows(load: Load) -> int:
    """The size of the group that a row is in, on average."""
    return sum(size * size for size in load.sizes) // max(load.live_rows, 1) or load.rows
