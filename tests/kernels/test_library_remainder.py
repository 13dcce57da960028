"""On Hopper, the library's pass after the product stores only what is not there yet."""

from dataclasses import replace

import pytest

from gemmtune.core.problem import Load
from gemmtune.core.target import H100
from gemmtune.kernels.library import kernel as library
from gemmtune.kernels.library.remainder import remainder_of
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
