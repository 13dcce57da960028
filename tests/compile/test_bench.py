import pytest
import torch

from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.measure import measure
from gemmtune.bench.overhead import Figure, Overhead
from gemmtune.bench.suites import select_cases
from gemmtune.bench.unbacked import UnbackedCase
from gemmtune.core.problem import Load
from gemmtune.runtime import winners
from support.graphs import logged
from support.products import DEVICE


def test_the_unbacked_suite_has_its_four_cases():
    sizes = [(case.load.rows, case.n, case.k) for case in select_cases("unbacked", None)]
    assert sizes == [(16, 4096, 4096), (128, 4096, 4096), (128, 1536, 2048), (1024, 1536, 2048)]


@pytest.mark.parametrize("load", [Load(16), Load(48, (16, 0, 24, 8))])
def test_an_unbacked_case_runs_the_site_that_it_tunes_with_its_rows_hidden(load, caplog):
    case = UnbackedCase("small", 32, 64, load)
    (task,) = case.tasks()
    measured = measure(case, torch.device(DEVICE), ["aten"], MeasuredRates(1e6, 1e6))
    assert (measured.errors, list(measured.times_us)) == ({}, ["gemmtune", "aten"])
    assert [record.site for record in winners.site_states()] == [task.problem.site]
    assert task.problem.site.epilogue
    assert logged(caplog, "of [u0, 64]")


def test_one_figure_over_its_limit_fails_the_overhead():
    figures = Figure("free", 9.0, "s"), Figure("at", 1.03, "x", 1.03), Figure("over", 26, "us", 25)
    assert [Overhead("", "", figures[:count]).ok for count in (2, 3)] == [True, False]
