"""Checks a case's contenders, then times them together."""

import statistics
from collections.abc import Callable, Collection
from typing import Any

import torch

from gemmtune.bench.case import Case, Measurement
from gemmtune.bench.floor import MeasuredRates
from gemmtune.core.errors import first_line
from gemmtune.kernels.registry import describe_device
from gemmtune.search.measure.timing import time_interleaved

ROUNDS = 25


def measure(
    case: Case, device: torch.device, peers: Collection[str], rates: MeasuredRates
) -> Measurement:
    """Check each contender of a case, and time those that are right as CUDA graphs."""
    torch.compiler.reset()  # the cases share code, which would count as recompiling it
    race = case.race(device, peers)
    replays, errors = {}, {}
    for name, call in race.contenders.items():
        try:
            replay, result = as_graph(call, device)
        except Exception as error:  # a peer may not take the case, in any way that it likes
            errors[name] = f"failed: {first_line(error)}"
            continue
        if fault := race.fault(name, result):
            errors[name] = f"wrong result: {fault}"
        else:
            replays[name] = replay
    samples_us = time_interleaved(list(replays.values()), ROUNDS, device) if replays else []
    return Measurement(
        case.suite,
        case.name,
        case.kind,
        describe_device(device).name,
        rates.floor_us(*case.work()),
        {name: statistics.median(times) for name, times in zip(replays, samples_us, strict=True)},
        race.kernel(),
        errors,
        {name: race.saved_bytes(name) for name in replays} if race.saved_bytes else {},
    )


def as_graph(call: Callable[[], Any], device: torch.device) -> tuple[Callable[[], object], Any]:
    """Capture the call in a CUDA graph, and return its replay and result. A CPU uses the call."""
    result = call()  # compiles and tunes whatever must be
    if device.type != "cuda":
        return call, result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    graph.replay()
    return graph.replay, result
