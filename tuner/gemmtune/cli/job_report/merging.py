"""Merging the processes' counts, and any timings, into the report's rows."""

import collections
import contextlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemmtune.cli.job_report.cases import Case, cached_timings, cases_of
from gemmtune.core import words
from gemmtune.core.problem import Problem
from gemmtune.core.tally import FOLDER, Count, Gemm, Linear, Tally, Times, Timing
from gemmtune.core.wire import from_data


@dataclass(frozen=True)
class SiteRow:
    """One module's GEMM. Times are of a call, and `saved_s` is over the calls of all ranks.

    A GEMM `in_layer` has no saving of its own: it is part of its layer's.
    """

    module: str
    op: str
    calls: int
    kernel: str | None
    reason: str | None
    shape: str
    work: str
    backward: bool
    compiled: bool
    in_layer: bool = False
    tuned: bool = False
    keys: tuple[str, ...] = ()
    timed_kernel: str | None = None
    time_us: float | None = None
    stock_us: float | None = None
    saved_s: float | None = None


@dataclass(frozen=True)
class LayerRow:
    """One module's fused expert layer, forward or backward, and the code that `stock_us` is of."""

    module: str
    op: str
    calls: int
    backward: bool
    compiled: bool
    stock: str | None
    time_us: float | None
    stock_us: float | None
    saved_s: float | None


@dataclass(frozen=True)
class JobReport:
    """The report. `saved_s` is a rank's share of the rows' savings, which is the job's own.

    `untimed_calls` are those of gemmtune's that it leaves out. `eager_linears` are the models'
    `nn.Linear` modules that no compiled graph holds: torch runs them, unseen.
    """

    ranks: int
    devices: tuple[str, ...]
    sites: tuple[SiteRow, ...]
    layers: tuple[LayerRow, ...]
    eager_linears: tuple[Linear, ...]
    saved_s: float | None
    untimed_calls: int
    tallies: tuple[Tally, ...] = field(repr=False)  # what it was made of, which the JSON omits


def read(folder: Path) -> JobReport:
    """Merge the files of the job's processes, with the timings that an earlier `--tune` left."""
    tallies = []
    for path in sorted((folder / FOLDER).glob("*.json")):
        with contextlib.suppress(OSError, ValueError):  # a file is whole, unless a disk was full
            tallies.append(from_data(Tally, json.loads(path.read_bytes())))
    _, usages = cases_of(counts_in(tallies))
    return report_of(tallies, cached_timings(usages.items()))


def counts_in(tallies: Iterable[Tally]) -> list[Count]:
    return [count for tally in tallies for count in tally.counts]


def report_of(tallies: Sequence[Tally], timings: dict[Case, Timing]) -> JobReport:
    counts = counts_in(tallies)
    cases, _ = cases_of(counts)
    timing_of = {count: timings[case] for count, case in cases.items() if case in timings}
    sites = [_site_row(group, timing_of) for group in _grouped(counts, _site_key)]
    layers = [_layer_row(group, timing_of) for group in _grouped(counts, _layer_key)]
    modules = list(dict.fromkeys(count.origin.module for count in counts))
    sites.sort(key=lambda row: (modules.index(row.module), row.backward, not row.in_layer))
    layers.sort(key=lambda row: (modules.index(row.module), row.backward))
    ranks = len({tally.rank for tally in tallies if tally.counts})
    savings = [row.saved_s for row in (*sites, *layers) if row.saved_s is not None]  # type: ignore[attr-defined]
    wholes = [count for count in cases if count.layer_pass or not count.origin.layer]
    linears = dict.fromkeys(linear for tally in tallies for linear in tally.linears)
    return JobReport(
        ranks,
        tuple(dict.fromkeys(count.gemm.device.name for count in counts if count.gemm)),
        tuple(sites),
        tuple(layers),
        tuple(linear for linear in linears if linear.module not in modules),
        sum(savings) / ranks if savings else None,
        sum(count.calls for count in wholes if count not in timing_of),
        tuple(tallies),
    )


def _grouped(counts: Sequence[Count], key: Callable[[Count], Hashable]) -> Iterable[list[Count]]:
    groups = collections.defaultdict(list)
    for count in counts:
        if (name := key(count)) is not None:
            groups[name].append(count)
    return groups.values()


def _site_key(count: Count) -> Hashable:
    what = count.gemm.site if count.gemm else count.left
    return what and (count.origin, what)


def _layer_key(count: Count) -> Hashable:
    return count.layer_pass and count.origin


def _site_row(group: Sequence[Count], timing_of: dict[Count, Timing]) -> SiteRow:
    origin, left, calls = group[0].origin, group[0].left, sum(count.calls for count in group)
    modes = origin.backward, origin.compiled
    if left:
        return SiteRow(origin.module, left.op, calls, None, left.reason, left.shape, "", *modes)
    gemms: list[tuple[Gemm, Count]] = [(count.gemm, count) for count in group if count.gemm]
    site = gemms[0][0].site
    rows = sorted({load.rows for gemm, _ in gemms for load in gemm.loads or [gemm]})  # type: ignore[attr-defined]
    span = rows[0] if len(rows) == 1 else f"({rows[0]}-{rows[-1]})"
    timed = [(timing_of[count], count.calls) for count in group if count in timing_of]
    time_us, stock_us, saved_s = _times([(timing.forward, calls) for timing, calls in timed])
    row = SiteRow(
        origin.module,
        site.op,
        calls,
        _most_called((gemm.candidate.kernel, count.calls) for gemm, count in gemms),
        None,
        words.shape_of(site, span),
        words.work_in_job(site, origin),
        *modes,
        in_layer=origin.layer is not None,
        tuned=all(gemm.tuned for gemm, _ in gemms),
        keys=tuple(dict.fromkeys(Problem.at(site, gemm.rows).key for gemm, _ in gemms)),
        timed_kernel=_most_called((timing.candidates[0].kernel, calls) for timing, calls in timed),
    )
    return replace(
        row, time_us=time_us, stock_us=stock_us, saved_s=None if origin.layer else saved_s
    )


def _layer_row(group: Sequence[Count], timing_of: dict[Count, Timing]) -> LayerRow:
    origin = group[0].origin
    assert origin.layer is not None
    timed = [
        (times, count.calls)
        for count in group
        if (timing := timing_of.get(count))
        and (times := timing.backward if origin.backward else timing.forward)
    ]
    code = "transformers' experts" if origin.layer.in_transformers else "torch ops"
    mode = "compiled" if origin.compiled else "eager"
    return LayerRow(
        origin.module,
        "moe" if origin.layer.argument("expert_ids") else "grouped_moe",
        sum(count.calls for count in group),
        origin.backward,
        origin.compiled,
        f"{code}, {mode}" if origin.layer.has_stock else None,
        *_times(timed),
    )


def _times(timed: Sequence[tuple[Times, int]]) -> tuple[float | None, float | None, float | None]:
    """The mean times of a call, ours and stock's, and the seconds saved over all the calls."""
    if not timed:
        return None, None, None
    total = sum(calls for _, calls in timed)
    ours_us = sum(times.time_us * calls for times, calls in timed)
    if any(times.stock_us is None for times, _ in timed):
        return ours_us / total, None, None
    stock_us = sum((times.stock_us or 0) * calls for times, calls in timed)
    return ours_us / total, stock_us / total, (stock_us - ours_us) / 1e6


def _most_called(kernels: Iterable[tuple[str, int]]) -> str | None:
    totals: collections.Counter[str] = collections.Counter()
    for kernel, calls in kernels:
        totals[kernel] += calls
    return max(totals, key=totals.__getitem__, default=None)
