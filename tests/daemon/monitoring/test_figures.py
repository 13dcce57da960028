"""What the metrics and the page say, against figures worked out by hand."""

import dataclasses
import math

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Conditions, Trial
from gemmtune.core.target import CPU, H100, Device, Target
from gemmtune.core.wire import Sample
from gemmtune.daemon.fleet.device_workers import WorkerState
from gemmtune.daemon.metrics import Metrics
from gemmtune.daemon.page import plots
from gemmtune.db import stats, traffic
from gemmtune.db.store import Store
from support import stored
from support.postgres import Postgres
from support.stored import EVEN, FAST, FASTER, GPU, LIBRARY, SKEWED, UPGRADED

pytestmark = pytest.mark.xdist_group("figures")

MIX = Task(stored.task().problem, (Load(64, EVEN, weight=3), Load(64, SKEWED)))


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request):
    on_server = request.param == "postgresql"
    url = request.getfixturevalue("postgres").new_database(True) if on_server else "sqlite://"
    with Store(url) as opened:
        yield opened


def scrape(store, targets=(GPU,), workers=()):
    text = Metrics(store.database, lambda: targets, lambda: workers).exposition().decode()
    return {
        (sample.name.removeprefix("gemmtune_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_floor_is_the_slower_of_arithmetic_and_memory(store, tuned):
    tuned(time_us=200.0)
    tuned(MIX, time_us=10.0)
    # The skewed load leaves one group's weights unread.
    even, skewed = (2 * (64 * 32 + groups * 64 * 32 + 64 * 64) for groups in (4, 3))
    seen = scrape(store)
    assert seen["floor_share_ratio", "max"] == pytest.approx(2**37 / 989e6 / 200)
    assert seen["floor_share_ratio", "min"] == pytest.approx((3 * even + skewed) / 4 / 3.35e6 / 10)
    assert seen["speedup", "geomean"] == pytest.approx(math.sqrt(1.5 * 30))


def test_an_unknown_device_s_roof_is_what_it_reached(store, tuned):
    cpu = Target(CPU, GPU.families)
    tuned(target=cpu)
    tuned(MIX, target=cpu, time_us=10.0)
    served = stats.served_winners(store.database, cpu)
    assert (served.roof.published, served.roof.flops_per_us) == (False, 2**37 / 200)
    assert max(served.floor_shares()) == pytest.approx(1)


def test_only_the_newest_winners_in_service_are_read(store, tuned, monkeypatch):
    monkeypatch.setattr(stats, "NEWEST_WINNERS", 2)
    for n in (16, 32, 48, 64):
        last = tuned(stored.task(n, f"n{n}"))
    store.block(last, "wrong")
    store.promote(stored.winner(FASTER, 16))  # as an import does, with no trials
    served = stats.served_winners(store.database, GPU)
    assert served.total == 3
    assert [(it.label, bool(it.work)) for it in served.newest] == [("n16", False), ("n48", True)]
    assert stats.served_winners(store.database, UPGRADED).total == 0
    assert scrape(store, [UPGRADED])["stale_winners",] == 3


def test_coverage_weighs_calls_and_minds_the_reporter_s_versions(store, tuned):
    tuned(MIX)
    store.observe(stored.report(Sample(64, EVEN, 100), Sample(64, SKEWED, 500)))
    store.observe(stored.report(Sample(128, EVEN, 300)))
    store.observe(stored.report(Sample(64, EVEN, 100), target=UPGRADED))
    seen, per_s = scrape(store), math.log(2) / traffic.HALF_LIFE_S
    assert seen["observed_calls_per_second", "true"] == pytest.approx(600 * per_s, rel=0.05)
    assert seen["observed_calls_per_second", "false"] == pytest.approx(400 * per_s, rel=0.05)
    first, second = stats.busiest(store.database, 2)
    assert (first.total_calls, first.tuned, first.load.sizes) == (600, True, SKEWED)
    assert (second.rows, second.tuned) == (128, False)


def test_a_search_is_its_latest_mix_in_order(store, tuned):
    def add(candidate, load, us):
        store.add_trial(Trial(MIX.problem, load, GPU, candidate, "ok", samples_us=(us,)))

    def times_us():
        (search,) = stats.searches(store.database, 3)
        return [attempt.time_us for attempt in search.attempts]

    add(LIBRARY, Load(64, (64, 0, 0, 0)), 1.0)
    tuned(MIX, 10.0, 20.0)
    add(FASTER, MIX.loads[0], 4.0)
    assert times_us() == [20, 30, None, 10]  # its other load is still to come
    add(FASTER, MIX.loads[1], 8.0)
    assert times_us() == [20, 30, None, 10, 5]

    plot = plots.progress(stats.searches(store.database, 1)[0])
    assert [y for _, y in plot.lines["best"][::2]] == [plot.y.at(us) for us in (20, 20, 10, 5)]
    assert [mark.kind for mark in plot.marks] == ["library", "slower", "failed", "triton", "triton"]


def test_a_winner_sits_under_the_roof_at_its_speed(store, tuned):
    tuned(time_us=200.0)
    plot = plots.roofline(stats.served_winners(store.database, GPU))
    (mark,), (_, ridge, flat) = plot.marks, plot.lines["roof"]
    assert (mark.x, mark.y) == (plot.x.at(4096 / 3), plot.y.at(2**37 / 200e6))
    assert (ridge, flat[1]) == ((plot.x.at(989 / 3.35), plot.y.at(989)), ridge[1])
    assert ridge[0] < mark.x < flat[0]
    assert mark.y > flat[1]


@pytest.mark.parametrize(
    ("device", "dtypes", "roofs_tflops"),
    [
        (H100, ["bfloat16", "float8_e4m3fn"], {"roof": 989, "roof fp8": 1978}),
        (H100, ["float8_e4m3fn"], {"roof fp8": 1978}),
        (
            Device("new card", 100, 148),
            ["bfloat16", "float8_e4m3fn"],
            {"roof": 250, "roof fp8": 500},
        ),
        (Device("NVIDIA A100-SXM4-80GB", 80, 108), ["float8_e4m3fn"], {"roof": 312}),
    ],
)
def test_each_winner_has_the_roof_of_its_dtype(store, tuned, device, dtypes, roofs_tflops):
    target = Target(device, GPU.families)
    for dtype in dtypes:
        tflops = 250 if dtype == "bfloat16" else max(roofs_tflops.values())
        task = Task(Problem(Site("dense", dtype, None, 4096, 4096), 4096), (Load(4096),))
        tuned(task, time_us=2**37 / (tflops * 1e6), target=target)
    plot = plots.roofline(stats.served_winners(store.database, target))
    tops = {kind: corners[-1][1] for kind, corners in plot.lines.items()}
    assert tops == {kind: plot.y.at(tflops) for kind, tflops in roofs_tflops.items()}
    assert plot.marks[0].y == min(tops.values()) > plot.y.end


@pytest.mark.parametrize(("low", "high"), [(0.9, 1.12), (8, 41), (3, 2000), (1e-5, 1e9)])
def test_an_axis_has_a_few_ticks_in_order(low, high):
    ticks = plots.Axis("", low, high, 0, 100).ticks()
    assert 2 <= len(ticks) <= 8
    for at, text in ticks:
        assert at == pytest.approx(
            100 * math.log(float(text.replace(",", "")) / low, high / low), abs=0.1
        )


def test_many_groups_share_bars():
    bars = plots.bars(Load(1 << 17, (1,) * 65535 + (4,)))
    assert bars == [0.25] * (plots.MAX_BARS - 1) + [1]


def test_users_add_no_series(store, tuned):
    tuned()
    before = scrape(store).keys()
    for n in range(1, 4):
        text = f'"}} 1\nforged{n} 1'
        tuned(stored.task(16 * n, text), name=text, best=dataclasses.replace(FAST, kernel=text))
        theirs = Target(dataclasses.replace(GPU.device, name=text), GPU.families)
        store.observe(stored.report(Sample(64, EVEN), target=theirs))
    assert scrape(store).keys() == before


def test_a_worker_keeps_its_label_from_node_to_node(store):
    hot = Conditions(1200, None, 88, 690.0, ("power_cap", "thermal"))
    capped = Conditions(1700, None, 60, 700.0, ("power_cap",))
    workers = [
        WorkerState("ray:0 on node-17", "paused", "throttled", (), hot, 2),
        WorkerState("ray:1 on node-17", "tuning", None, (), capped),
        WorkerState("ray:2", "starting", None, ()),
    ]
    seen = scrape(store, workers=workers)
    assert [key[1:] for key in seen if key[0] == "worker_state" and seen[key]] == [
        ("paused", "ray:0"),
        ("tuning", "ray:1"),
        ("starting", "ray:2"),
    ]
    assert [seen.get(("gpu_throttled", f"ray:{n}")) for n in range(3)] == [1, 0, None]
    assert (seen["gpu_clock_hertz", "ray:0"], seen["worker_losses_total", "ray:0"]) == (1.2e9, 2)
