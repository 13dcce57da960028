"""Prometheus metrics. Labels hold fixed words or the daemon's devices, never a request's."""

import itertools
import math
import statistics
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemmtune.core.errors import StoreError
from gemmtune.core.results import Outcome, Trial
from gemmtune.core.target import FAMILIES, Target
from gemmtune.core.wire import LookupResponse
from gemmtune.daemon.fleet.device_workers import Activity, WorkerState
from gemmtune.db import catalog, clock, jobs, stale_winners, stats, validations
from gemmtune.db.database import Database

_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 5)
_SEARCHED_VALIDATIONS = 20  # for each workload's latest report

Targets = Callable[[], Sequence[Target]]
Workers = Callable[[], Sequence[WorkerState]]


class Metrics:
    """Counters since this process started, and gauges that each scrape reads from the database."""

    def __init__(self, database: Database, targets: Targets, workers: Workers) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_Stored(database, targets))
        self._registry.register(_Devices(targets, workers))
        ProcessCollector(registry=self._registry)
        self._trials = self._counter("trials", "Trials run.", "outcome", "family")
        self._lookups = self._counter("lookups", "Queries answered.", "result")
        self.tuning_seconds = self._counter("tuning_seconds", "Time spent on tasks.")
        self.promotions = self._counter("promotions", "Tasks that gave a problem a new winner.")
        self._latency = Histogram(
            "gemmtune_lookup_seconds",
            "Time to answer a batch of queries and queue its misses.",
            buckets=_LATENCY_BUCKETS_S,
            registry=self._registry,
        )
        self._hits, self._misses = self._lookups.labels("hit"), self._lookups.labels("miss")
        # Prometheus sees no increase in a series that appears with its first event.
        for labels in itertools.product(get_args(Outcome), FAMILIES):
            self._trials.labels(*labels)

    def count_trial(self, trial: Trial) -> None:
        self._trials.labels(trial.outcome, trial.candidate.family).inc()

    def count_lookup(self, response: LookupResponse, elapsed_s: float) -> None:
        hits = sum(answer.hit for answer in response.answers)
        self._hits.inc(hits)
        self._misses.inc(len(response.answers) - hits)
        self._latency.observe(elapsed_s)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"gemmtune_{name}", meaning, labels, registry=self._registry)


class _Stored(Collector):
    """Collects the gauges that are read from the database."""

    def __init__(self, database: Database, targets: Targets) -> None:
        self._database, self._targets = database, targets
        self._described: tuple[object, list[Metric]] = None, []

    def collect(self) -> Iterator[Metric]:
        try:
            stored = [*self._queue(), *self._traffic(), *self._checks(), *self._winners()]
        except StoreError:
            stored = []  # the counters are still worth a scrape
        yield _gauge("database_up", "Whether the database can be read.", bool(stored))
        yield from stored

    def _queue(self) -> Iterator[Metric]:
        counts = jobs.task_counts(self._database)
        depth = sum(counts[state] for state in jobs.UNFINISHED)
        yield _gauge("queue_depth", "Tasks that are queued or running.", depth)
        oldest = jobs.oldest_waiting(self._database)
        age_s = max(time.time() - oldest, 0.0) if oldest else 0.0
        yield _gauge("queue_age_seconds", "How long the oldest queued task has waited.", age_s)
        yield _labelled("jobs", "Jobs in the database.", "state", jobs.job_counts(self._database))

    def _traffic(self) -> Iterator[Metric]:
        seen = stats.coverage(self._database)
        rates = {"true": seen.tuned_per_s, "false": seen.untuned_per_s}
        yield _labelled("observed_calls_per_second", "Calls that jobs report.", "tuned", rates)
        yield _gauge("saved_seconds", "Estimated GPU time saved against the library.", seen.saved_s)

    def _checks(self) -> Iterator[Metric]:
        """The gauges of rechecks and validations."""
        slower = len(stale_winners.regressions(self._database))
        yield _gauge("regressions", "Winners that a recheck found slower than at first.", slower)
        counts = validations.counts(self._database)
        yield _labelled("validations", "Validations in the database.", "state", counts)
        if (last := validations.last_finished(self._database)) and last.finished_at:
            passed = last.state == "passed"
            yield _gauge("validation_passed", "Whether the latest validation passed.", passed)
            yield _gauge(
                "validation_timestamp_seconds",
                "When the latest validation ended.",
                last.finished_at,
            )
            if last.verdict and (speedup := last.verdict.step_speedup):
                meaning = "The speed-up over torch of the latest validation's steps."
                yield _gauge("validation_step_speedup", meaning, speedup)
        ratios = _imbalances(validations.recent(self._database, _SEARCHED_VALIDATIONS))
        meaning = "The busiest rank's work over the mean, when last validated."
        yield _labelled("rank_imbalance_ratio", meaning, "workload", ratios)

    def _winners(self) -> list[Metric]:
        """The winners' gauges, cached until a winner changes, since they scan them all."""
        targets = self._targets()
        with self._database.read() as connection:
            moment = clock.now(connection).stamp, targets
        if self._described[0] != moment:
            self._described = moment, list(self._describe_winners(targets)) if targets else []
        return self._described[1]

    def _describe_winners(self, targets: Sequence[Target]) -> Iterator[Metric]:
        """Compute the gauges of the winners' counts, speed-ups and shares of the floor."""
        database = self._database
        stale = sum(stale_winners.count_stale(database, target) for target in targets)
        yield _gauge("stale_winners", "Winners that an upgrade has voided.", stale)
        tallies = [tally for target in targets for tally in catalog.tallies(database, target)]
        families: Tally[str] = Tally()
        for tally in tallies:
            families[tally.kernel.partition(".")[0]] += tally.winners
        counts = {family: families[family] for target in targets for family in target.families}
        yield _labelled("winners", "Winners that hold on the daemon's targets.", "family", counts)
        speedups = {}
        if compared := sum(tally.compared for tally in tallies):
            speedups = {
                "min": min(tally.least or math.inf for tally in tallies),
                "geomean": math.exp(sum(tally.log_sum or 0.0 for tally in tallies) / compared),
                "max": max(tally.most or 0.0 for tally in tallies),
            }
        yield _labelled("speedup", "The winners' speed-up over the library.", "stat", speedups)
        shares = [s for it in targets for s in stats.served_winners(database, it).floor_shares()]
        yield _spread("floor_share_ratio", "The floor over the newest winners' times.", shares)


class _Devices(Collector):
    """Collects the metrics of the daemon's targets, workers and GPUs."""

    def __init__(self, targets: Targets, workers: Workers) -> None:
        self._targets, self._workers = targets, workers

    def collect(self) -> Iterator[Metric]:
        labels = ["device", "arch", "key"]
        info = GaugeMetricFamily("gemmtune_target_info", "What is tuned for.", labels=labels)
        for target in self._targets():
            info.add_metric([target.device.name, str(target.device.arch), target.key], 1)
        yield info
        # The rest of a name is its Ray node's, and nodes come and go.
        workers = {worker.name.partition(" ")[0]: worker for worker in self._workers()}
        yield from self._health(workers)
        yield from self._conditions(workers)

    def _health(self, workers: Mapping[str, WorkerState]) -> Iterator[Metric]:
        """Each worker's state, and how often it was lost."""
        states = GaugeMetricFamily(
            "gemmtune_worker_state", "1 for what a worker is doing.", labels=["worker", "state"]
        )
        losses = CounterMetricFamily(
            "gemmtune_worker_losses", "Workers that died or did not start.", labels=["worker"]
        )
        for name, worker in workers.items():
            losses.add_metric([name], worker.losses)
            for state in get_args(Activity):
                states.add_metric([name, state], worker.state == state)
        yield from (states, losses)

    def _conditions(self, workers: Mapping[str, WorkerState]) -> Iterator[Metric]:
        """Each GPU's temperature, power, clock and throttling at its latest timing."""
        gpus = {name: worker.conditions for name, worker in workers.items()}
        clocks_hz = {n: it.sm_clock_mhz * 1e6 for n, it in gpus.items() if it.sm_clock_mhz}
        readings: dict[str, Mapping[str, float | None]] = {
            "temperature_celsius": {name: it.temperature_c for name, it in gpus.items()},
            "power_watts": {name: it.power_w for name, it in gpus.items()},
            "clock_hertz": clocks_hz,
            "throttled": {
                name: bool({*gpus[name].throttling} - {"power_cap"}) for name in clocks_hz
            },
        }
        for name, values in readings.items():
            yield _labelled(f"gpu_{name}", "As of the GPU's latest timing.", "worker", values)


def _imbalances(newest_first: Sequence[validations.Validation]) -> dict[str, float]:
    """By workload, the busiest rank's work over the mean, in its latest report."""
    ratios = {}
    for validation in reversed(newest_first):
        for report in validation.verdict.reports if validation.verdict else ():
            cp_steps, moe_steps = [report.get("work_per_rank")], report.get("rows_per_rank")
            for workload, steps in (("cp", cp_steps), ("moe", moe_steps or ())):
                if each := [max(s) / statistics.fmean(s) for s in steps if s and any(s)]:
                    ratios[workload] = statistics.fmean(each)
    return ratios


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gemmtune_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Mapping[Any, float | None]) -> Metric:
    """A gauge with one label. Values of `None` are left out."""
    family = GaugeMetricFamily(f"gemmtune_{name}", meaning, labels=[label])
    for label_value, value in values.items():
        if value is not None:
            family.add_metric([label_value], value)
    return family


def _spread(name: str, meaning: str, ratios: Sequence[float]) -> Metric:
    """A gauge of the ratios' minimum, geometric mean and maximum."""
    values = {}
    if ratios:
        mean = statistics.geometric_mean(ratios)
        values = {"min": min(ratios), "geomean": mean, "max": max(ratios)}
    return _labelled(name, meaning, "stat", values)
