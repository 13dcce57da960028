"""Compiling what the cases run in many processes at once, before any of it is timed."""

import contextlib
import multiprocessing
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from gemmtune.bench.case import Case
from gemmtune.bench.external import sonic
from gemmtune.core.errors import GemmtuneError
from gemmtune.core.process import die_with_parent, usable_cpus
from gemmtune.kernels.registry import describe_device
from gemmtune.runtime.selection import compile_defaults

MAX_PROCESSES = 8  # each holds one case's inputs on the GPU
# What runs once in another process, the slowest first. The other peers keep what they tune as they
# compile, which needs a quiet GPU. Our layer has small kernels beside its GEMMs.
AHEAD = (
    ("fp8-gemms", "deepgemm"),
    *(("layer", name) for name in ("sonic", "triton_kernels", "vllm", "gemmtune")),
    *(("fp8", name) for name in ("vllm", "gemmtune")),
    *(("mxfp4", name) for name in ("triton_kernels", "gemmtune", "bf16")),
)


def compile_ahead(cases: Sequence[Case], peers: Collection[str], device: torch.device) -> None:
    """Fill the caches on disk. What fails here fails again, and is reported, when it is timed."""
    sites = dict.fromkeys(task.problem.site for case in cases for task in case.tasks())
    workers = min(MAX_PROCESSES, usable_cpus())
    with ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), die_with_parent
    ) as pool:
        by_kind = {c.kind: c for c in cases if c.suite == "layer" and c.kind != "decode"}
        for case in by_kind.values() if "sonic" in peers else ():
            for tile in sonic.TILES:  # its GEMMs' binaries serve every model
                pool.submit(compile_sonic, case, tile, device)
        for suite, contender in AHEAD:
            for case in cases:
                if case.suite == suite and contender in ("gemmtune", *peers):
                    pool.submit(call_once, case, contender, device)
        with contextlib.suppress(GemmtuneError):
            compile_defaults(sites, describe_device(device))


def compile_sonic(case: Case, tile: sonic.Tile, device: torch.device) -> None:
    """Compile SonicMoE's GEMMs of a case with one tile. This process then uses no other."""
    with contextlib.suppress(Exception):
        sonic.only_tile(tile)
    call_once(case, "sonic", device)


def call_once(case: Case, contender: str, device: torch.device) -> None:
    with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Exception):
        for name, call in case.race(device, [contender]).contenders.items():
            if name.partition(":")[0] == contender:
                call()
