"""What the backward pass launches: passes that two GEMMs share, and a combine beside a GEMM."""

import pytest
import torch

from gemmtune.core.target import H100
from gemmtune.kernels.moe import permute
from gemmtune.runtime import winners
from gemmtune.runtime.moe import overlap
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import Model
from support.experts import arguments, assert_as_close_as_torch, ours, results
from support.kernels import KERNELS, ON_GPU


@pytest.fixture(autouse=True)
def no_plans():
    winners.clear()
    yield
    winners.clear()


@pytest.fixture
def combines(monkeypatch):
    """The blocks of each backward combine that is launched, or `None` if it runs alone."""

    def noted(pending, move, **options):
        def launch(*tensors, **others):
            found.append(others.get("blocks"))
            move(*tensors, **others)

        run(pending, launch, **options)

    found, run = [], overlap.PendingCombine.run
    monkeypatch.setattr(overlap.PendingCombine, "run", noted)
    return found


@pytest.mark.skipif(ON_GPU, reason="counts the passes in torch's ops")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("paired", [False, True])
def test_the_gradient_and_the_tokens_are_each_copied_once(monkeypatch, paired, transposed):
    def counted(source, *others, **options):
        copied.append(source.data_ptr())
        gather(source, *others, **options)

    copied, gather = [], permute.gather_in_torch
    monkeypatch.setattr(permute, "gather_in_torch", counted)
    call = arguments(transposed=transposed, kernel="library")
    halves = {"w_gate_up": call["w_gate_up"].chunk(2, 1)} if paired else {}
    out = ours(**call | halves)
    copied.clear()
    out.backward(grad := torch.ones_like(out))
    assert copied == [grad.data_ptr(), call["x"].data_ptr()]


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_combine_that_is_offered_to_a_gemm_runs_once(monkeypatch, combines, is_taken):
    def taking(launch_for, site, *others):
        gemm = launch_for(site, *others)

        def run(operands, allocate):
            if operands.routing and operands.routing.beside:
                offered.append((site.m, site.n))
                if is_taken:
                    operands.routing.beside()
            return gemm(operands, allocate)

        return run

    offered = []
    monkeypatch.setattr(overlap, "may_overlap", lambda rows: True)
    monkeypatch.setattr(overlap, "blocks_beside", lambda *_: 2)
    with winners.launch_hook(taking):
        assert_as_close_as_torch(arguments("padded", 70, 264, 8, 3, 2, kernel="library"))
    assert (offered, combines) == ([(16, 264)], [2 if is_taken else None])


def test_a_combine_takes_more_multiprocessors_beside_a_shorter_gemm():
    def blocks(inner, **config):
        model = Model("any", hidden=2048, intermediate=inner, experts=64, top_k=8)
        site = layer_sites(model, "bfloat16", backward=True)["gate_up wgrad"]
        return overlap.blocks_beside(site, config, H100)

    assert 0 < blocks(2048, dynamic=True) < blocks(512, dynamic=True) < H100.sms / 4
    assert blocks(64, dynamic=True) == blocks(512, dynamic=False) == blocks(512) == 0


@pytest.mark.hopper
@pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")
def test_beside_a_gemm_a_combine_gives_the_same_bits(monkeypatch, combines):
    call = arguments("padded", 4099, hidden=1544, inner=512, experts=24, top_k=8, kernel="cute")
    first, *others = (results(ours, call) for _ in range(8))
    assert len(combines) == 8
    assert all(combines)
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
    monkeypatch.setattr(overlap, "may_overlap", lambda rows: False)
    for name, alone in results(ours, call).items():
        exact = {} if name == "expert_weights" else {"rtol": 0, "atol": 0}  # summed another way
        torch.testing.assert_close(first[name], alone, **exact)
