import pytest
import torch

import gemmtune
from gemmtune.bench import host_time
from gemmtune.bench.overhead import Figure


def test_every_case_runs_and_new_rows_never_repeat(monkeypatch):
    rows, grouped_mm = [], gemmtune.grouped_mm

    def counted(a, *arguments, **options):
        rows.append(len(a))
        return grouped_mm(a, *arguments, **options)

    monkeypatch.setattr(gemmtune, "grouped_mm", counted)
    figures = list(host_time.measure(torch.device("cpu"), rounds=2, calls=2))

    assert len({figure.name for figure in figures}) == 20
    assert all(figure.value > 0 for figure in figures)
    looser = [figure.name for figure in figures if figure.limit > 25]
    assert looser == [
        f"default: {form}epilogue, new rows{mode}"
        for form in ("", "dense ")
        for mode in ("", ", inference mode")
    ]
    new = [count for count in rows if count > 256]
    assert len(set(new)) == len(new) == 16


def test_the_layer_is_held_to_its_bound_unless_it_trains(capsys):
    figures = list(host_time.measure_layer(torch.device("cpu"), 1, 1, sizes=(2, 1, 32, 32)))
    assert [figure.limit for figure in figures] == [*[60] * 6, None] * 3
    assert figures[-2].name == "moe, 2048 tokens, MXFP4, out="
    assert host_time.report(figures[-1:]) == 0
    assert capsys.readouterr().out.endswith(" us\n")


@pytest.mark.parametrize(("time_us", "status"), [(25.0, 0), (25.1, 1)])
def test_a_figure_past_its_bound_fails_the_run(time_us, status, capsys):
    figures = [Figure("first", time_us, "us", 25.0), Figure("second", 30.0, "us", 35.0)]
    assert host_time.report(figures) == status
    first, second = capsys.readouterr().out.splitlines()
    assert f"{time_us} us  (at most 25)" in first
    assert ("TOO SLOW" in first, "TOO SLOW" in second) == (bool(status), False)
