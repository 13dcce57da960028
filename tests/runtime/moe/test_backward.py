"""Which passes the backward pass runs, and which GEMMs share them."""

import pytest
import torch

from gemmtune.kernels.moe import permute
from gemmtune.runtime import winners
from support.experts import arguments, assert_as_close_as_torch, ours
from support.kernels import ON_GPU


@pytest.fixture(autouse=True)
def no_plans():
    winners.clear()
    yield
    winners.clear()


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


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gathers", [False, True])
def test_down_wgrad_reads_rows_only_if_down_dgrad_has_copied_them(gathers, transposed):
    def hook(launch_for, site, *others):
        gemm = launch_for(site, *others)
        if site.form == "ragged_k" and 40 in (site.m, site.n):
            wgrads.append((site.top_k, site.shares_pass))

        def leaving_no_rows(operands, allocate):
            routing = operands.routing._replace(shared=None)
            return gemm(operands._replace(routing=routing), allocate)

        return leaving_no_rows if gathers and site.shares_pass else gemm

    wgrads = []
    with winners.launch_hook(hook):
        assert_as_close_as_torch(arguments("padded", transposed=transposed, kernel="library"))
    assert wgrads == [(3 if gathers else 0, False)]
