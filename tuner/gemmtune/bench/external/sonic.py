"""SonicMoE's layer, forward and backward, without its router's GEMM and top-k.

Its own tuning takes minutes for each model. Here each of its GEMMs takes the fastest of `TILES`,
and its combine the fastest of `COMBINE_BLOCKS`.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.bench.external import import_peer
from gemmtune.bench.peers import quack_interface
from gemmtune.search.measure.timing import time_interleaved

Tile = tuple[int, int, bool]  # rows, columns and ping-pong, in a cluster of 2 x 1

TILES: tuple[Tile, ...] = ((128, 192, True), (128, 256, False), (128, 128, True))
COMBINE_BLOCKS = ((1024, 1, 4), (2048, 2, 4), (512, 4, 4), (1024, 8, 8))  # columns, choices, warps
ROUNDS = 5


def sonic_layer(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The steps of `moe_TC_softmax_topk_layer` after its router. Ids are int32, and all valid."""
    sonic, (tokens, top_k), experts = _functional(), ids.shape, len(w_down)
    sizes = experts, experts + 1, *[ids.numel()] * 3
    counts, offs, *tables = (ids.new_empty(size) for size in sizes)
    sonic.TC_topk_router_metadata_triton(ids, experts, counts, offs, *tables)
    common = top_k, *tables, None, False, import_peer("sonicmoe.enums").ActivationType.SWIGLU
    first, second = w_gate_up.permute(1, 2, 0), w_down.permute(1, 2, 0)
    is_inference, is_concatenated = not x.requires_grad, True
    activated, product = sonic._UpProjection.apply(
        x, first, None, offs, ids.numel(), *common, is_inference, is_concatenated
    )
    out: Tensor = sonic._DownProjection.apply(
        activated, product, second, None, weights, offs, tokens, *common
    )
    return out


@functools.cache
def _functional() -> Any:
    """Import SonicMoE's functions, and bound their tuning."""
    import triton

    import_peer("sonicmoe")
    combine = import_peer("sonicmoe.functional.reduction_over_k_gather").token_gather_sum_kernel
    combine.configs = [
        triton.Config({"BLOCK_H": columns, "BLOCK_K": choices}, num_warps=warps, num_stages=4)
        for columns, choices, warps in COMBINE_BLOCKS
    ]
    use_tiles(TILES)
    return import_peer("sonicmoe.functional")


def use_tiles(tiles: Sequence[Tile]) -> None:
    """Make SonicMoE's GEMMs choose among these tiles. QuACK's own tuner is left as it is."""
    forward: Any = import_peer("sonicmoe.functional.forward")
    backward: Any = import_peer("sonicmoe.functional.backward")
    quack = quack_interface()
    forward.gemm = backward.gemm = _with_fastest(tiles, quack.gemm_tuned.fn)
    forward.gemm_gated = _with_fastest(tiles, quack.gemm_gated)
    backward.gemm_dgated = _with_fastest(tiles, quack.gemm_dgated)


def only_tile(tile: Tile) -> None:
    """Use one tile from now on, so that several processes can each compile one."""
    _functional()
    use_tiles([tile])


def _with_fastest(tiles: Sequence[Tile], gemm: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a QuACK GEMM, so that its first call at each shape times the tiles."""
    chosen: dict[tuple[Any, ...], Tile] = {}

    def run(a: Tensor, b: Tensor, **options: Any) -> Any:
        def launch(tile: Tile) -> Any:
            return gemm(a, b, config=_config(tile), **options)

        key = a.shape, a.stride(), b.shape, b.stride(), options.get("store_preact")
        if key not in chosen:
            chosen[key] = _fastest(tiles, launch, a.device)
        return launch(chosen[key])

    return run


def _fastest(tiles: Sequence[Tile], launch: Callable[[Tile], Any], device: torch.device) -> Tile:
    """The fastest of the tiles that a GEMM takes, or the first if it takes none."""
    taken = []
    for tile in tiles:
        with contextlib.suppress(Exception):
            launch(tile)
            taken.append(tile)
    if len(taken) < 2:
        return [*taken, *tiles][0]
    calls = [functools.partial(launch, tile) for tile in taken]
    times_us = list(map(statistics.median, time_interleaved(calls, ROUNDS, device)))
    return taken[times_us.index(min(times_us))]


@functools.cache  # QuACK keys its plans on a config's id
def _config(tile: Tile) -> Any:
    rows, columns, pingpong = tile
    return import_peer("quack.gemm_config").GemmConfig(
        tile_m=rows,
        tile_n=columns,
        pingpong=pingpong,
        cluster_m=2,
        cluster_n=1,
        is_dynamic_persistent=False,
    )
