"""Untuned defaults, and the pretuned winners."""

import dataclasses
import statistics
from pathlib import Path

import pytest

from gemmtune.cli import main
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100
from gemmtune.kernels import defaults
from gemmtune.kernels.pretuned import Pretuned, format_pretuned, parse_pretuned, pretuned_winners
from gemmtune.kernels.registry import all_kernels, default_candidate, kernel_named, target_for
from gemmtune.search.lab.pretune import pretuned_tasks, tune_models
from gemmtune.search.lab.recorded import carried_over
from gemmtune.search.lab.recording import read_recording
from gemmtune.search.lab.reference import reference_tasks
from gemmtune.search.sampler.space import Space, binary_of
from gemmtune.search.sampler.warm_start import pretuned_seeds
from support.kernels import BUSY_EPILOGUE, site_of

ROOT = Path(__file__).parents[2]
TASK = pretuned_tasks()[0]
SITE, TMA = TASK.problem.site, kernel_named("triton.tma")


@pytest.fixture
def pretune(monkeypatch):
    def replace(*configs):
        winners = [Pretuned(TASK.problem, H100, (Candidate(TMA.name, c),)) for c in configs]
        monkeypatch.setattr(defaults, "pretuned_winners", lambda: winners)
        defaults._ladder.cache_clear()
        return winners

    yield replace
    defaults._ladder.cache_clear()


@pytest.mark.parametrize(
    "site",
    [
        SITE,
        site_of("ragged_k", "mn", m=2048, n=768, groups=4096),
        site_of("ragged_n", groups=1),
        site_of("dense", n=4096, k=4096, epilogue=BUSY_EPILOGUE),
        site_of("batched", m=1, n=1, k=1, dtype="float32", aligned=False, epilogue=BUSY_EPILOGUE),
    ],
    ids=lambda site: site.describe(),
)
def test_a_site_has_a_few_defaults_and_at_most_one_waits_for_cute(site):
    chosen = {default_candidate(site, bucket_of(1 << shift), H100) for shift in range(31)}
    binaries = {binary_of(kernel_named(c.kernel), site, c.config, H100) for c in chosen}
    assert len(binaries) <= defaults.MOST_CONFIGS
    assert sum(name == "cute.hopper" for name, _ in binaries) <= 1
    for candidate in chosen:
        assert kernel_named(candidate.kernel).accepts(site, candidate.config, H100)


@pytest.mark.skipif(not kernel_named("cute.hopper"), reason="needs the cute extra")
@pytest.mark.parametrize(("size", "family"), [(256, "triton"), (2048, "cute")])
def test_a_site_too_small_to_repay_its_compile_has_no_cute_default(size, family):
    site = site_of("ragged_m", n=size, k=size, groups=8)
    assert default_candidate(site, 16384, H100).family == family


@pytest.mark.skipif(not kernel_named("cute.hopper"), reason="needs the cute extra")
def test_a_large_dense_site_waits_for_cute_only_if_it_has_an_epilogue():
    fused = next(task for task in reference_tasks() if task.label == "gelu 8192x4096x1024")
    sites = fused.problem.site, dataclasses.replace(fused.problem.site, epilogue=None)
    assert [default_candidate(site, 8192, H100).family for site in sites] == ["cute", "library"]


def test_a_pretuned_runner_up_does_not_displace_the_winner(pretune, monkeypatch):
    pretune()
    pointer = kernel_named("triton.pointer")
    best = Candidate(pointer.name, max(pointer.space(SITE, H100), key=lambda c: c["block_m"]))
    second = Candidate(TMA.name, max(TMA.space(SITE, H100), key=lambda c: c["block_m"]))
    pretuned = [Pretuned(TASK.problem, H100, (best, second))]
    monkeypatch.setattr(defaults, "pretuned_winners", lambda: pretuned)
    for kernels, expected in (((TMA, pointer), best), ((TMA,), second)):
        assert defaults.default_of(kernels, SITE, TASK.problem.bucket, H100) == expected


def test_defaults_are_near_the_recorded_best_with_no_pretuned_winner(pretune):
    pretune()
    ratios = []
    for path in ROOT.glob("recordings/*.xz"):
        recording = carried_over(read_recording(path))
        problem, times_us = recording.task.problem, recording.times_us()
        default = default_candidate(problem.site, problem.bucket, H100)
        ratios.append(times_us[default] / min(times_us.values()))
    assert len(ratios) >= 8
    assert statistics.geometric_mean(ratios) < 1.10


def test_a_pretuned_winner_is_the_default_and_a_seed_even_after_a_setting_is_added(pretune):
    odd = next(c for c in TMA.space(SITE, H100) if c["block_m"] == 256)
    winners = pretune({name: value for name, value in odd.items() if name != "band"})
    assert default_candidate(SITE, TASK.problem.bucket, H100).config == odd
    seeds = pretuned_seeds(TASK.problem, H100, Space(TASK, [TMA], H100), winners)
    assert [seed.config for seed in seeds] == [odd]


def test_a_pretuned_winner_that_has_left_the_space_is_never_used(pretune):
    winners = pretune(TMA.space(SITE, H100)[0] | {"stages": 64}, {"unknown": 1})
    default = default_candidate(SITE, TASK.problem.bucket, H100)
    assert kernel_named(default.kernel).accepts(SITE, default.config, H100)
    assert default.config["block_m"] < TMA.space(SITE, H100)[0]["block_m"]  # nor is its like
    assert pretuned_seeds(TASK.problem, H100, Space(TASK, [TMA], H100), winners) == []


def test_pretuning_keeps_each_family_s_best_and_other_cards(store, tmp_path):
    path, url = tmp_path / "shipped.json", f"sqlite:///{tmp_path / 'trials.db'}"
    library = Candidate("library.aten", {})
    fast, wrong, slow = (Candidate(TMA.name, config) for config in TMA.space(SITE, H100)[:3])
    cards = H100, dataclasses.replace(H100, name="NVIDIA H200")
    for card in cards:
        target = target_for(card, all_kernels())
        head = TASK.problem, TASK.loads[0], target
        for candidate, time_us in ((slow, 9.0), (fast, 5.0), (wrong, 1.0)):
            store.add_trial(Trial(*head, candidate, "ok", samples_us=(time_us,)))
        store.add_trial(Trial(*head, wrong, "wrong", "final", "at an edge"))
        store.promote(Winner(TASK.problem, target, library, 4.0))
        with pytest.raises(SystemExit, match="0"):
            main(["search", "ship", str(path), "--limit", "0", "--db", url])
    assert parse_pretuned(path.read_text()) == tuple(
        Pretuned(TASK.problem, c, (fast,)) for c in cards
    )


def test_every_pretuned_site_reads_back():
    best = (Candidate("library.aten", {}),)
    winners = tuple(Pretuned(task.problem, H100, best) for task in pretuned_tasks())
    assert len({each.problem for each in winners}) == len(winners)
    assert any(each.problem.site.epilogue for each in winners)
    assert parse_pretuned(format_pretuned(winners)) == winners


def test_the_data_is_there_and_stays_small():
    assert {each.problem.site.form for each in pretuned_winners()} == {"ragged_m", "ragged_k"}
    files = [*ROOT.glob("recordings/**/*.xz"), *ROOT.glob("kernels/*.json")]
    assert sum(path.stat().st_size for path in files) < 720_000


def test_fp8_layers_are_pretuned_and_can_be_chosen(store):
    fp8 = [task for task in pretuned_tasks() if "fp8" in task.label]
    assert {task.problem.site.b_scaling for task in fp8} == {Scaling(128, 128)}
    assert {bool(task.problem.site.top_k) for task in fp8} == {False, True}
    with pytest.raises(InputError, match="no label has 'int4'"):
        next(tune_models(store, "cpu", 1.0, "int4"))


def test_a_pretuned_winner_bears_only_on_sites_with_operands_as_wide():
    fp8 = next(t.problem for t in pretuned_tasks() if "fp8 moe down" in t.label)
    for theirs, other in ((fp8, TASK.problem), (TASK.problem, fp8)):
        assert defaults._is_like(Pretuned(theirs, H100, ()), theirs.site, H100)
        assert not defaults._is_like(Pretuned(theirs, H100, ()), other.site, H100)
