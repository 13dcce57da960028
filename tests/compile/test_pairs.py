"""Two GEMMs of one input that meet in an epilogue become one GEMM with two weights."""

import pytest
import torch
import torch.nn.functional as F

from gemmtune.runtime import winners
from support.graphs import assert_like_eager, compiled, logged, tensor


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def arguments(grad=False, n=48):
    return tensor(2, 12, 32, grad=grad), tensor(48, 32, grad=grad), tensor(n, 32, grad=grad)


def paired(graphs):
    return [op for op in graphs.ops() if op.target is torch.ops.gemmtune.paired_mm.default]


@pytest.mark.parametrize(("grad", "stored"), [(False, 1), (True, 3)])
def test_a_gate_is_one_gemm_that_stores_only_what_the_gradient_needs(graphs, grad, stored):
    assert_like_eager(compiled(swiglu), swiglu, *arguments(grad))
    (op,) = paired(graphs)
    assert len(op.meta["val"]) == stored
    assert [node for node in graphs.ops() if node.graph is op.graph] == [op]
    assert sum(bool(state.site.b_pair) for state in winners.site_states()) == 1


def test_the_rows_of_a_pair_may_change_in_inductors_own_code():
    function, (_, gate, up) = compiled(swiglu), arguments()
    for rows in (5, 7, 40):
        assert_like_eager(function, swiglu, tensor(rows, 32), gate, up)
    assert [state.site.b_pair for state in winners.site_states()] == ["n"]


def test_other_captured_tensors_keep_their_places(graphs):
    def function(x, gate, up, before, after):
        return (before * (x @ gate.T)).tanh() * (x @ up.T) - after

    _, gate, up = arguments()
    assert_like_eager(
        compiled(function), function, tensor(24, 32), gate, up, tensor(24, 1), tensor(24, 48)
    )
    assert len(paired(graphs)) == 1


def of_two_inputs(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x.flip(0), up)


def of_two_layouts(x, gate, up):
    return F.silu(F.linear(x, gate)) * (x @ up.view(32, 48))


def read_across(x, gate, up):
    return F.linear(x, gate).view(48, 24).T.reshape(2, 12, 48) * F.linear(x, up)


def read_meanwhile(x, gate, up):
    first = F.linear(x, gate)
    early = first @ gate
    return early, first * F.linear(x, up)


@pytest.mark.parametrize("function", [of_two_inputs, of_two_layouts, read_across, read_meanwhile])
def test_what_is_no_pair_stays_two_gemms(graphs, caplog, function):
    assert_like_eager(compiled(function), function, *arguments())
    assert paired(graphs) == []
    assert bool(logged(caplog, "is not paired")) == (function is read_meanwhile)
