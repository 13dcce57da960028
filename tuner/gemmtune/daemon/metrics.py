"""Prometheus metrics. Every label value comes from a fixed set, and none from a request."""

import statistics
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemmtune.core.errors import StoreError
from gemmtune.core.results import Trial
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupResponse
from gemmtune.db import catalog, clock, jobs, upgrades, validations
from gemmtune.db.database import Database

_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 5)


class Metrics:
    """Counters since this process started, and gauges that each scrape reads from the database."""

    def __init__(self, database: Database, target: Callable[[], Target | None]) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_Gauges(database, target))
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


class _Gauges(Collector):
    def __init__(self, database: Database, target: Callable[[], Target | None]) -> None:
        self._database = database
        self._target = target
        self._described: tuple[object, list[Metric]] = None, []

    def collect(self) -> Iterator[Metric]:
        target = self._target()
        if target:
            yield _target_info(target)
        try:
            stored = [*self._queue(), *self._checks(), *(self._winners(target) if target else ())]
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

    def _checks(self) -> Iterator[Metric]:
        slower = len(upgrades.regressions(self._database))
        yield _gauge("regressions", "Winners that a recheck found slower than at first.", slower)
        counts = validations.counts(self._database)
        yield _labelled("validations", "Validations in the database.", "state", counts)
        if (last := validations.last_finished(self._database)) and last.finished_at:
            passed = last.state == "passed"
            yield _gauge("validation_passed", "Whether the latest validation passed.", passed)
            yield _gauge("validation_timestamp_seconds", "When it ended.", last.finished_at)
            if last.verdict and (speedup := last.verdict.step_speedup):
                yield _gauge("validation_step_speedup", "Its steps' speed-up over torch.", speedup)

    def _winners(self, target: Target) -> list[Metric]:
        """These take a pass over all the winners, so they are kept until one changes."""
        with self._database.read() as connection:
            moment = clock.stamp(connection), target
        if self._described[0] != moment:
            self._described = moment, list(self._describe_winners(target))
        return self._described[1]

    def _describe_winners(self, target: Target) -> Iterator[Metric]:
        stale = upgrades.count_stale(self._database, target)
        yield _gauge("stale_winners", "Winners that an upgrade has voided.", stale)
        times = catalog.winner_times(self._database, target)
        families = Tally(kernel.partition(".")[0] for kernel, _, _ in times)
        counts = {family: families[family] for family in target.families}
        yield _labelled("winners", "Winners that hold on the daemon's target.", "family", counts)
        ratios = [library / ours for _, ours, library in times if library and ours]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            values = {"min": min(ratios), "geomean": mean, "max": max(ratios)}
            yield _labelled("speedup", "Those winners' speed-up over the library.", "stat", values)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gemmtune_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"gemmtune_{name}", meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _target_info(target: Target) -> Metric:
    labels = {"device": target.device.name, "arch": str(target.device.arch), "key": target.key}
    family = GaugeMetricFamily("gemmtune_target_info", "What is tuned for.", labels=list(labels))
    family.add_metric(list(labels.values()), 1)
    return family
