"""On Hopper, the library's pass after the product stores only what is not there yet."""

from dataclasses import replace

import pytest

from gemmtune.core.problem import Load
from gemmtune.core.target import H100
from gemmtune.kernels import registry
from gemmtune.kernels.library import kernel as library
from gemmtune.kernels.library.remainder import remainder_of
from gemmtune.kernels.registry import default_candidate
from gemmtune.kernels.tl.finish import Finish
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands
from support.epilogues import swiglu, swiglu_and_halves, swiglu_with_input, with_epilogue
from support.kernels import TORCH_DEVICE, device, site_of

# An epilogue, the axis of its pair, and how many outputs the pass stores.
CASES = {
    "product first": (lambda x, t: (x, x.relu() + t.bias), None, 1),
    "product widened": (lambda x, t: (x.relu(), x.float()), None, 2),
    "gate": (swiglu_and_halves, None, 3),
    "pair": (swiglu, "n", 1),
    "pair and its halves": (swiglu_and_halves, "n", 1),
    "pair, joined": (swiglu_with_input, "n", 2),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stored_product_is_not_copied(monkeypatch, name):
    function, pair, stored = CASES[name]
    site = replace(with_epilogue(site_of("dense", n=96, k=64), function), b_pair=pair)
    assert len(remainder_of(site, H100).site.graph.outputs) == stored
    monkeypatch.setattr(library, "Finish", lambda site, _, dtype: Finish(site, device(), dtype))
    expected = Expected(site, make_operands(site, Load(21), TORCH_DEVICE), Load(21))
    assert expected.check(library.LibraryKernel().load(site, {}, H100)) is None


def test_untuned_a_bias_is_added_by_cublas_itself():
    site = with_epilogue(site_of("dense", n=96, k=64), lambda x, t: x + t.bias)
    assert {default_candidate(site, rows, H100).family for rows in (1, 8192)} == {"library"}
    assert library.LibraryKernel().builds(site, {}, H100) == []
    expected = Expected(site, make_operands(site, Load(21), TORCH_DEVICE), Load(21))
    assert expected.check(library.LibraryKernel().load(site, {}, H100)) is None


@pytest.mark.parametrize(("k", "family"), [(512, "triton"), (4096, "library")])
def test_untuned_a_fused_kernel_runs_only_if_it_should_beat_cublas_and_a_pass(
    monkeypatch, k, family
):
    without_cute = [kernel for kernel in registry.all_kernels() if kernel.family != "cute"]
    monkeypatch.setattr(registry, "all_kernels", lambda: without_cute)
    site = replace(with_epilogue(site_of("dense", n=28672, k=k), swiglu_and_halves), b_pair="n")
    assert default_candidate(site, 8192, H100).family == family
