"""The `mxfp4` suite, on a small model."""

import pytest

from gemmtune.bench.batches import Batch
from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.measure import measure
from gemmtune.bench.mxfp4 import Mxfp4LayerCase
from gemmtune.bench.suites import select_cases
from gemmtune.runtime import winners
from gemmtune.workloads.models import Model
from support.kernels import TORCH_DEVICE

RATES = MeasuredRates(flops_per_us=800e6, bytes_per_us=3.04e6)
CASE = Mxfp4LayerCase(Batch(Model("small", hidden=96, intermediate=64, experts=8, top_k=2), 6))


def test_the_floors():
    floors_us = {case.name: RATES.floor_us(*case.work()) for case in select_cases("mxfp4", None)}
    assert list(floors_us) == ["gpt-oss-20b/1", "gpt-oss-20b/64", "gpt-oss-20b/2048"]
    assert floors_us["gpt-oss-20b/1"] == pytest.approx(4 * 3 * 2880**2 * 4.25 / 8 / 3.04e6, 0.002)
    assert floors_us["gpt-oss-20b/2048"] == pytest.approx(6 * 8192 * 2880**2 / 800e6)


def test_a_case_tunes_what_it_runs_and_both_layers_are_right():
    winners.clear()
    measured = measure(CASE, TORCH_DEVICE, ["bf16"], RATES)
    assert measured.errors == {}
    assert list(measured.relative_errors) == ["gemmtune", "bf16"]
    assert all(0.001 < error < 0.006 for error in measured.relative_errors.values())
    ran = {record.site for record in winners.site_states()}
    assert ran == {task.problem.site for task in CASE.tasks()}


def test_a_result_a_twentieth_out_is_wrong():
    race = CASE.race(TORCH_DEVICE, [])
    assert race.fault("gemmtune", race.contenders["gemmtune"]() * 1.05)
