"""Checks a case's contenders, then times them together."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from gemmtune.bench.case import Case, Measurement
from gemmtune.bench.floor import MeasuredRates
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import first_line
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Launch
from gemmtune.kernels.registry import default_candidate, describe_device, kernel_named
from gemmtune.runtime import winners
from gemmtune.search.measure.neighbours import Crowd
from gemmtune.search.measure.timing import Call, Setting, time_interleaved, time_sustained

ROUNDS = 25
TURNS, SETTLING_CALLS, TIMED_CALLS = 33, 2, 2  # of a sustained case, and in each turn
MOST_MISSES = 3  # of a crowd: so few cannot move a median
CROWD_MISSED = "failed: the kernel that crowds it did not run beside it"


def measure(
    case: Case, device: torch.device, peers: Collection[str], rates: MeasuredRates
) -> Measurement:
    """Check each contender of a case, and time those that are right as CUDA graphs.

    Of a peer's variants, named `peer:variant`, only the fastest is kept.
    """
    torch.compiler.reset()  # the cases share code, which would count as recompiling it
    race = case.race(device, peers)
    calls = dict(race.contenders)
    if "default" in peers and _has_winner(case, device):
        calls["default"] = functools.partial(_untuned, calls["gemmtune"])
    replays, errors, relative_errors = {}, {}, {}
    for name, call in calls.items():
        contender = "gemmtune" if name == "default" else name.partition(":")[0]
        try:
            replay, result = as_graph(call, device)
        except ImportError as error:
            errors[name] = f"skipped: {first_line(error)}"
            continue
        except Exception as error:  # a peer may not take the case, in any way that it likes
            errors[name] = f"failed: {first_line(error)}"
            continue
        if fault := race.fault(contender, result):
            errors[name] = f"wrong result: {fault}"
        else:
            replays[name], relative_errors[name] = replay, race.error(contender, result)
    if case.is_crowded and device.type == "cuda":
        times_us, crowded_us = _alone_and_crowded(replays, device)
        errors |= {name: CROWD_MISSED for name in replays if name not in times_us}
    elif case.is_sustained:
        turns_us = time_sustained([*replays.values()], TURNS, device, SETTLING_CALLS, TIMED_CALLS)
        times_us, crowded_us = _medians(replays, turns_us), {}
    else:
        samples_us = time_interleaved(list(replays.values()), ROUNDS, device)
        times_us, crowded_us = _medians(replays, samples_us), {}
    kept = _fastest_variants(times_us)
    return Measurement(
        case.suite,
        case.name,
        case.kind,
        describe_device(device).name,
        rates.floor_us(*case.work(), fp8=case.is_fp8),
        {peer: times_us[name] for peer, name in kept.items()},
        race.kernel(),
        errors,
        _bytes_of(kept, race.saved_bytes),
        {peer: e for peer, name in kept.items() if (e := relative_errors[name]) is not None},
        {peer: name.partition(":")[2] for peer, name in kept.items() if name != peer},
        regime=case.regime(),
        crowded_us={peer: crowded_us[name] for peer, name in kept.items() if name in crowded_us},
        peak_bytes=_bytes_of(kept, race.peak_bytes),
    )


def _bytes_of(names: Iterable[str], count: Callable[[str], int] | None) -> dict[str, int]:
    return {name: count(name) for name in names if name != "default"} if count else {}


def _medians(names: Iterable[str], samples_us: Iterable[list[float]]) -> dict[str, float]:
    return dict(zip(names, map(statistics.median, samples_us), strict=True))


def _alone_and_crowded(
    calls: Mapping[str, Call], device: torch.device
) -> tuple[dict[str, float], dict[str, float]]:
    """Each call's two times, from the same rounds. There are none if the crowd was often absent."""
    with torch.cuda.device(device):
        crowd, count = Crowd(describe_device(device)), len(calls)
    settings: list[Setting] = [*[contextlib.nullcontext] * count, *[crowd.present] * count]
    samples_us = time_interleaved([*calls.values()] * 2, ROUNDS, device, settings=settings)
    if crowd.misses() > MOST_MISSES:
        return {}, {}
    return _medians(calls, samples_us[:count]), _medians(calls, samples_us[count:])


def _fastest_variants(times_us: dict[str, float]) -> dict[str, str]:
    """The full name of each contender's fastest variant."""
    kept: dict[str, str] = {}
    for name, time_us in times_us.items():
        peer = name.partition(":")[0]
        if time_us <= times_us[kept.get(peer, name)]:
            kept[peer] = name
    return kept


def _has_winner(case: Case, device: torch.device) -> bool:
    problems = (task.problem for task in case.tasks())
    return any(winners.choice_for(each.site, each.bucket, device)[1] for each in problems)


def _untuned(call: Callable[[], Any]) -> Any:
    """Make the call as if no site had a winner."""
    with winners.launch_hook(
        lambda _, site, rows, device, __: _default(site, bucket_of(rows), device)
    ):
        return call()


@functools.cache  # a captured graph needs its kernels to stay loaded
def _default(site: Site, bucket: int, device: torch.device) -> Launch:
    spec = describe_device(device)
    candidate = default_candidate(site, bucket, spec)
    kernel = kernel_named(candidate.kernel)
    assert kernel is not None
    return kernel.load(site, candidate.config, spec)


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
