import json

import pytest
import torch

from gemmtune.core.wire import from_data, to_data
from gemmtune.validate import CpReport, CpSpec, validate_cp
from gemmtune.validate.cp import attention, checks
from gemmtune.validate.cp.layouts import Layout, recommend, torch_layout_warning
from gemmtune.validate.cp.run import RankJob
from gemmtune.validate.ranks.launch import run_ranks
from gemmtune.validate.ranks.placement import place
from validate import planted, rank_jobs

CASES = {
    name: RankJob(docs, balancer, "eager" if name.startswith("bad") else "aot_eager", attend)
    for name, docs, balancer, attend in [
        ("causal, off", (16,), "none", True),
        ("causal, on", (16,), "head-tail", True),
        ("ragged", (1025, 1), "per-document", True),
        ("whole blocks", (37, 200, 19), "per-document", True),
        ("round-robin", (512,), "round-robin", False),
        ("torch", (4, 12), "torch-per-document", False),
        ("bad restore", (4, 12), "per-document", False),
        ("bad mask", (4, 12), "per-document", True),
        ("bad gradient", (4, 12), "per-document", True),
        ("plain collectives", (4, 8, 4), "per-document", True),
    ]
}


@pytest.fixture(scope="module")
def checked():
    ranks = run_ranks(planted.cp_cases, CASES, place(2, "cpu"), 580)
    return {
        name: {it.name: it for it in checks.judge(job, [rank[name] for rank in ranks], False)}
        for name, job in CASES.items()
    }


def failures(found):
    return {name: check.detail for name, check in found.items() if check.status == "failed"}


@pytest.mark.parametrize("case", ["causal, on", "ragged", "whole blocks", "plain collectives"])
@pytest.mark.xdist_group("cp ranks")
def test_sharded_attention_matches_unsharded(checked, case):
    assert {name: check.status for name, check in checked[case].items()} == {
        **dict.fromkeys(["restore", "balance", "outputs", "gradients"], "passed"),
        "flex backward": "skipped",
    }


@pytest.mark.xdist_group("cp ranks")
def test_right_values_do_not_excuse_lopsided_work(checked):
    assert failures(checked["causal, off"]) == {
        "balance": "rank 1 does 1.47x the mean: work per rank is 36, 100"
    }


@pytest.mark.xdist_group("cp ranks")
def test_attention_that_did_not_run_is_skipped(checked):
    statuses = [check.status for check in checked["round-robin"].values()]
    assert statuses == ["passed", "passed", "skipped", "skipped"]


@pytest.mark.xdist_group("cp ranks")
def test_torchs_layout_by_document_fails(checked):
    if not torch_layout_warning():
        assert not failures(checked["torch"])
        return
    assert "26, 62; this torch lays tokens out by document" in failures(checked["torch"])["balance"]


@pytest.mark.xdist_group("cp ranks")
def test_planted_faults_are_named(checked):
    assert list(failures(checked["bad restore"])) == ["restore"]
    assert failures(checked["bad mask"])["outputs"].startswith("the output of token")
    assert list(failures(checked["bad gradient"])) == ["gradients"]
    assert failures(checked["bad gradient"])["gradients"].startswith("dk of token")


def test_the_reference_does_not_depend_on_its_chunks(monkeypatch):
    docs, inputs = (5, 1, 26), torch.randn(4, 1, 2, 32, 8, dtype=torch.float64)
    q, k, v = (part.clone().requires_grad_() for part in inputs[:3])
    scores = attention.SOFT_CAP * torch.tanh(q @ k.mT / 8**0.5 / attention.SOFT_CAP)
    weights = scores.exp() * torch.block_diag(*(torch.ones(n, n).tril() for n in docs))
    out = weights / weights.sum(-1, keepdim=True) @ v
    expected = [out, *torch.autograd.grad(out, (q, k, v), inputs[3])]
    monkeypatch.setattr(attention, "REFERENCE_SCORES", 100)
    for got, right in zip(attention.reference(docs, *inputs), expected, strict=True):
        torch.testing.assert_close(got, right.float(), atol=1e-4, rtol=1e-4)


def test_a_killed_rank_fails_and_nothing_passes(monkeypatch):
    monkeypatch.setattr(checks, "run", rank_jobs.die)
    spec = CpSpec(docs=(4, 12), device="cpu")
    report = validate_cp(from_data(CpSpec, json.loads(json.dumps(to_data(spec)))))
    assert not report.ok
    assert "rank 1 died (Killed)" in report.check("ranks").detail
    assert {check.status for check in report.checks[1:]} == {"skipped"}
    assert from_data(CpReport, json.loads(json.dumps(to_data(report)))) == report


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_default_documents_suit_any_world(on_gpu):
    for world in range(1, 65):
        assert (
            sum(CpSpec(docs=checks._default_docs(world, on_gpu), world=world).docs) % (128 * world)
            == 0
        )


@pytest.mark.gpu
def test_a_ragged_last_block_on_a_gpu():
    report = validate_cp(CpSpec(docs=(1025,), world=1, device="cuda"))
    assert {check.status for check in report.checks} == {"passed"}, report.checks
    assert min(report.time_us_per_rank) > 0


@pytest.mark.parametrize(
    ("times_us", "expected"),
    [
        (((), ()), "few blocks"),
        (((90, 102), (100, 100)), "few blocks"),
        (((90, 120), (100, 100)), "even"),
    ],
)
def test_measured_times_outrank_blocks_unless_they_tie(times_us, expected):
    compared = [
        Layout("few blocks", (1, 9), (2, 3), times_us[0]),
        Layout("even", (5, 5), (4, 4), times_us[1]),
        Layout("other", unavailable="it cannot take the documents"),
    ]
    assert recommend(compared)[0] == expected


@pytest.mark.parametrize(
    ("first", "second", "because"),
    [
        ((9, 3, 2180.0), (5, 2, 2300.0), "whose slowest rank takes the least time, 2180.0 us"),
        (
            (9, 2, 2203.0),
            (5, 3, 2180.0),
            "whose busiest rank, among the 2 balancers within 3% of the best time, computes the "
            "fewest blocks (2); its slowest takes 2203.0 us, and the best time is 2180.0 us, b's",
        ),
        ((9, 2), (5, 3), "computes the fewest blocks (2); times were not measured"),
        ((9, 2, 7.0), (5, 3), "computes the fewest blocks (2); times were not measured"),
        ((5, 2), (9, 2), "ties for the fewest blocks (2), and of those has the least work"),
        ((5, 2), (5, 2), "ties with b's for the fewest blocks (2), and in work"),
        ((5, 2, 7.0), (5, 2, 7.0), "ties with b's for the fewest blocks (2), and in work"),
        ((5, 2), None, "the only one that can take these documents"),
    ],
)
def test_the_recommendation_says_what_decided_it(first, second, because):
    def layout(name, work, blocks, *time_us):
        return Layout(name, (work,), (blocks,), time_us)

    other = layout("b", *second) if second else Layout("b", unavailable="it cannot")
    name, reason = recommend([layout("a", *first), other])
    assert name == "a"
    assert because in reason
    assert ("least time" in reason) == ("least time" in because)
