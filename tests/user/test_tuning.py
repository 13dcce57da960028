"""The real search on users' kernels: interpreted on a CPU, and compiled where there is a GPU."""

import dataclasses
import os

import pytest
import torch

from gemmtune.core.problem import Site
from gemmtune.db.store import Store
from gemmtune.kernels.tl.interpreter import mend_loop_bounds
from gemmtune.kernels.user.kernel import UserKernel
from gemmtune.kernels.user.sites import site_of
from gemmtune.search.limits import Limits
from gemmtune.search.trials import TrialLog
from gemmtune.search.tuner import Tuner
from gemmtune.workloads.loads import synthetic_task
from support import user_kernels as kernels

pytestmark = pytest.mark.xdist_group("user tuner")

HAS_GPU = torch.cuda.is_available()
on_cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="module")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(f"sqlite:///{tmp_path_factory.mktemp('db')}/tuned.db") as opened:
        yield opened


@pytest.fixture(scope="module")
def tuner(store, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMTUNE_KERNELS", "support.user_kernels")
        limits = Limits(run_s=3 if HAS_GPU else 8, compile_workers=min(os.cpu_count() // 2, 4) or 1)
        with Tuner(store, device, limits=limits) as opened:
            yield opened


@pytest.fixture
def tune_planted(tuner, store):
    """The result, and the failed trial of each planted fault that has one."""

    def tune(name, rows=1024):
        x = torch.empty(rows, device="meta")
        arguments = {"x": x, "out": x, "n": rows}
        site, _ = site_of(kernels.PLANTED[name].definition, arguments, kernels.by_blocks(rows))
        result = tuner.tune(synthetic_task(site, rows), 100)
        trials = store.trials(result.task.problem, tuner.target)
        return result, {t.candidate.config["FAULT"]: t for t in trials if t.outcome != "ok"}

    return tune


def test_faulty_configs_are_recorded_and_skipped(tune_planted):
    result, failed = tune_planted("everything")
    assert result.winner.candidate.config["FAULT"] == kernels.FINE
    for fault, outcome, reason in [
        (kernels.WRONG, "wrong", "out disagrees with the reference: element ["),
        (kernels.SILENT, "wrong", "element [0] is nan"),
        (kernels.MUTATES, "wrong", "modified its input x"),
        (kernels.FAULTS, "crash", ""),
        (kernels.INVALID, "compile_error" if HAS_GPU else "crash", ""),
        (kernels.OVERRUNS, "wrong", "wrote outside out"),
    ]:
        assert failed[fault].outcome == outcome, failed[fault].error
        assert reason in failed[fault].error


def test_a_config_that_hangs_is_killed(tune_planted):
    result, failed = tune_planted("hanging")
    assert result.winner.candidate.config["FAULT"] == kernels.FINE
    assert failed[kernels.HANGS].outcome == "hang"


@pytest.mark.interpreter
@on_cpu_only
@pytest.mark.parametrize("name", ["all ragged", "unrefereed"])
def test_a_spent_budget_is_no_failure_when_only_the_first_config_is_bad(tuner, store, name):
    definition, x = kernels.PLANTED[name].definition, torch.empty(256, device="meta")
    site, _ = site_of(definition, {"x": x, "out": x, "n": 256}, kernels.by_blocks(256))
    task, (first, second, *_) = synthetic_task(site, 256), definition.candidates
    TrialLog(store, task, tuner.target, None).add_failure(
        first, "search", "hang", "took the budget"
    )
    assert tuner.tune(task, 1e-6).winner.candidate == second


@pytest.mark.interpreter
@on_cpu_only
def test_listed_configs_that_the_budget_leaves_untimed_are_named(tuner, caplog):
    definition, x = kernels.PLANTED["unrefereed"].definition, torch.empty(512, device="meta")
    site, _ = site_of(definition, {"x": x, "out": x, "n": 512}, kernels.by_blocks(512))
    task, (first, second, *_) = synthetic_task(site, 512), definition.candidates
    tuner.tune(task, 1e-6)
    assert f"of its {len(definition.listed)} configs untimed" in caplog.text
    assert [config.describe() in caplog.text for config in (first, second)] == [False, True]
    caplog.clear()
    tuner.tune(task, 100)
    assert "untimed" not in caplog.text


def test_with_no_reference_the_first_config_is_the_standard(tune_planted):
    result, failed = tune_planted("unrefereed")
    assert result.winner.candidate.config["FAULT"] == kernels.FINE
    assert not result.task.problem.site.call.has_reference
    assert "out disagrees with the first config" in failed[kernels.WRONG].error
    assert "modified its input x" in failed[kernels.MUTATES].error
    assert "stored nothing" in failed[kernels.SILENT].error


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("discordant", ["no other config agrees with the first", "give a reference"]),
        ("outnumbered", ["no other config agrees with the first", "FAULT=0"]),
        ("unstorable", ["pruning made the config BLOCK: 0.5"]),
        ("hopeless", ["no candidate works: 2 wrong", "disagrees with the reference"]),
        ("pruned away", ["its pruning leaves no config"]),
        ("empty", ["space is empty"]),
        ("bad reference", ["`reference` raised KeyError: 'weight'"]),
    ],
)
@pytest.mark.interpreter
@on_cpu_only
def test_a_kernel_with_nothing_to_promote_fails_with_the_reasons(tune_planted, name, reasons):
    result, _ = tune_planted(name)
    assert result.winner is None
    assert all(reason in result.error for reason in reasons), result.error


@pytest.mark.interpreter
@on_cpu_only
def test_a_faster_config_that_is_wrong_elsewhere_in_the_bucket_is_not_promoted(tune_planted):
    result, failed = tune_planted("ragged")
    assert result.winner.candidate.config["FAULT"] == kernels.FINE
    assert failed[kernels.RAGGED].error.startswith("at 769 rows, out disagrees")


@pytest.mark.interpreter
@on_cpu_only
def test_rows_that_no_config_takes_count_against_none(tune_planted):
    result, failed = tune_planted("all ragged")
    assert result.winner is not None
    assert not failed


def test_a_stray_load_and_an_index_within_the_tolerance_are_wrong(tuner, store):
    x, places = (
        torch.empty(1000, device="meta"),
        torch.empty(1000, dtype=torch.int32, device="meta"),
    )
    arguments = {"x": x, "total": x[:1], "places": places, "n": 1000}
    site, rows = site_of(kernels.sum_kernel.definition, arguments, kernels.by_blocks(1000))
    result = tuner.tune(synthetic_task(site, rows), 100)
    trials = store.trials(result.task.problem, tuner.target)
    errors = {t.candidate.config["FAULT"]: t.error for t in trials if t.outcome != "ok"}
    assert errors.keys() == {kernels.OVERRUNS, kernels.WRONG}
    assert errors[kernels.OVERRUNS].startswith("total disagrees")
    assert errors[kernels.WRONG].endswith("element [0] is 1, not 0")


def test_configs_that_pruning_edits_or_makes_are_tuned(tuner, store, site_run, device):
    kernel = kernels.PLANTED["made by pruning"]
    x, out = torch.ones(1024, device=device), torch.empty(1024, device=device)
    site, rows = site_run(kernel[kernels.by_blocks(1024)], x, out, 1024)
    result = tuner.tune(synthetic_task(site, rows), 100)
    trials = store.trials(result.task.problem, tuner.target)
    timed = {(t.candidate.config["BLOCK"], t.candidate.config["num_stages"]) for t in trials}
    assert timed == {(128, 4), (512, 3)}
    assert {trial.outcome for trial in trials} == {"ok"}
    assert UserKernel().accepts(site, result.winner.candidate.config, tuner.target.device)


def test_accumulators_are_reset_and_inputs_are_built(tuner, store, site_run, device):
    ids, seen = torch.randint(7, (500,), device=device), torch.zeros(500, device=device)
    site, rows = site_run(kernels.count, ids, 7, seen)
    result = tuner.tune(synthetic_task(site, rows), 100)
    trials = store.trials(result.task.problem, tuner.target)
    assert {trial.outcome for trial in trials} == {"ok"}
    assert {trial.candidate for trial in trials} == set(kernels.count_kernel.definition.candidates)


def test_a_persistent_matmul_with_descriptors_hooks_and_pruning(tuner, store, site_run, device):
    if device == "cpu":
        mend_loop_bounds()
    a, b = torch.randn(40, 64, device=device).half(), torch.randn(128, 64, device=device).half().T
    site, rows = site_run(kernels.matmul, a, b)
    result = tuner.tune(synthetic_task(site, rows), 100)
    trials = store.trials(result.task.problem, tuner.target)
    assert {trial.outcome for trial in trials} == {"ok"}, [trial.error for trial in trials]
    assert {trial.candidate.config["BM"] for trial in trials} == {16, 32}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"source": "0" * 12}, "the source of scale_kernel is 000000000000, but"),
        ({"kernel": "antigravity"}, "no kernel antigravity is loaded: name its module"),
        ({"values": (("ir_override", "'kernel.ptx'"),)}, "takes no argument ir_override"),
    ],
)
@pytest.mark.interpreter
@on_cpu_only
def test_a_site_can_name_only_what_was_loaded(tuner, site_run, device, change, reason):
    site, rows = site_run(kernels.scale, torch.ones(8, 16, device=device))
    foreign = Site.of_call(dataclasses.replace(site.call, **change))
    assert reason in tuner.tune(synthetic_task(foreign, rows), 1).error
