"""Predicts the time of a tiled GEMM on Hopper, well enough to rank configs.

The tensor cores, L2 and device memory each set a least time. They overlap, but not perfectly, so
the three combine as a norm that lies a little above their maximum.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.problem import Load, Site, least_bytes
from gemmtune.core.target import Device

SM_FLOPS_PER_US = 6.2e6
SM_L2_BYTES_PER_US = 5.5e4
MEMORY_LATENCY_US = 1.0
STORED_ELEMENTS_PER_US = 5e4  # for one multiprocessor, with no epilogue
ELEMENT_OPS_PER_US = 1.5e5
LAUNCH_US = 4.0
NORM = 4


@dataclass(frozen=True)
class Tiling:
    """How a kernel covers the product, in terms that every family shares."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    mma_width: int  # WGMMA's N
    exposed: float  # the share of the epilogue during which the tensor cores idle
    gap_us: float  # between a block's tiles
    efficiency: float = 1.0  # of the mainloop
    row_step: int = 0  # rows are computed in multiples of this; by default, of `block_m`
    k_step: int = 0  # likewise
    cluster_m: int = 1
    cluster_n: int = 1
    resident: int = 1  # blocks on a multiprocessor
    split_k: int = 1
    balanced: bool = False  # whether tiles go to whichever block is free


@functools.lru_cache(maxsize=4096)
def _steps(load: Load, step: int, least: int = 0) -> int:
    """How many steps of this size cover every group."""
    return int(np.maximum(-(-np.array(load.sizes) // step), least).sum())


_least_bytes = functools.lru_cache(maxsize=256)(least_bytes)


def memory_bytes_per_us(device: Device) -> float:
    return 4.3e6 if "H200" in device.name else 3.0e6


def predict_us(site: Site, load: Load, t: Tiling, device: Device) -> float:
    m, n, k = site.sizes(load.live_rows)
    batch = site.groups if site.form in ("batched", "ragged_k") else 1

    def covered(axis: str, size: int, step: int) -> int:
        return step * (_steps(load, step) if site.form == f"ragged_{axis}" else -(-size // step))

    tiles_m = covered("m", m, t.block_m * t.cluster_m) // t.block_m
    tiles_n = covered("n", n, t.block_n * t.cluster_n) // t.block_n
    tiles = batch * tiles_m * tiles_n * t.split_k
    rows = covered("m", m, t.row_step) if t.row_step else tiles_m * t.block_m
    depth = covered("k", k, t.k_step or t.block_k) * (1 if site.ragged else batch)
    columns = tiles_n * t.block_n

    # Shared memory must feed each WGMMA its 64 rows and its width, which a narrow one cannot hide.
    width = min(t.mma_width, rows / tiles_m) if t.row_step else t.mma_width
    feeding = max(0.96 + 10 / width, 0.5 + 32 / width)
    mma_us = 2 * rows * columns * depth * feeding / t.efficiency / SM_FLOPS_PER_US
    per_element_us = 1 / STORED_ELEMENTS_PER_US + (len(site.graph.nodes) - 1) / ELEMENT_OPS_PER_US
    epilogue_us = batch * rows * columns * t.split_k * per_element_us
    core_us = max(mma_us + t.exposed * epilogue_us, epilogue_us) + tiles * t.gap_us / t.resident
    lines = min(rows, m) * tiles_n / t.cluster_n + columns * tiles_m / t.cluster_m
    l2_us = lines * depth * ITEM_BYTES[site.dtype] / SM_L2_BYTES_PER_US

    # The last wave leaves multiprocessors idle, and so do uneven tiles that are dealt out in turn.
    waves = tiles / device.sms
    uneven = bool(t.row_step and site.ragged) or site.form == "ragged_k"
    if uneven and waves > 1:
        spread = 1 + (0.4 if t.balanced else 0.6 + 0.1 * math.sqrt(waves)) / waves
    else:
        spread = math.ceil(waves) / waves
    in_flight = min(tiles, device.sms * t.resident) * (t.stages - 1) * t.block_k * t.block_n * 2
    bandwidth = 1 / math.hypot(1 / memory_bytes_per_us(device), MEMORY_LATENCY_US / 2 / in_flight)
    partial_bytes = 8 * batch * m * n * t.split_k if t.split_k > 1 else 0
    memory_us = (_least_bytes(site, load) + partial_bytes) / bandwidth

    bounds = (core_us * spread / device.sms, l2_us * spread / device.sms, memory_us)
    launches = 1 + 0.5 * (t.split_k > 1) + 0.4 * (t.balanced and t.resident == 1)
    return launches * LAUNCH_US + sum(bound**NORM for bound in bounds) ** (1 / NORM)
