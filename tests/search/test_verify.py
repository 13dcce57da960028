import collections

import pytest
import torch

from gemmtune.core.epilogue import Capture, Epilogue, Node, Output
from gemmtune.core.problem import Load, Problem
from gemmtune.kernels.epilogue.evaluate import evaluate
from gemmtune.search.verify import check
from gemmtune.search.verify.check import Expected
from gemmtune.search.verify.edge_cases import edge_loads
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.sites import contiguous_site
from support.planted import right_launch

FORMS = ["dense", "batched", "ragged_m", "ragged_n", "ragged_k"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = (13, 0, 1, 22)
ACC = Node("acc")


def graph(*nodes, captures=(), scalars=0, dtype="bfloat16"):
    return Epilogue((ACC, *nodes), (Output(len(nodes), dtype),), captures, scalars)


EPILOGUES = {
    "none": None,
    "bias_tanh": graph(
        Node("capture", index=0),
        Node("add", (0, 1)),
        Node("tanh", (2,)),
        captures=(Capture("bfloat16", "row"),),
    ),
    "tiny": graph(Node("constant", value=1e-6), Node("mul", (0, 1))),
    "gated": graph(
        Node("capture", index=0),
        Node("sigmoid", (0,)),
        Node("mul", (1, 2)),
        captures=(Capture("float32", "full"),),
        dtype="float32",
    ),
    "steep": graph(Node("scalar", index=0), Node("div", (1, 0)), scalars=1),
    "jump": graph(Node("floor", (0,))),
    "mask": graph(Node("constant", value=0.0), Node("lt", (0, 1)), dtype="bool"),
    "two": Epilogue((ACC, Node("exp", (0,))), (Output(0, "bfloat16"), Output(1, "float32"))),
}


def expect(form, epilogue="none", dtype="bfloat16", scale=1.0):
    site = contiguous_site(
        form, dtype, 40, 40, 256, 4 ** (form != "dense"), "k", "k", EPILOGUES[epilogue]
    )
    load = Load(40, SIZES if site.ragged else ())
    operands = make_operands(site, load, DEVICE)
    operands.a.mul_(scale)
    return Expected(site, operands, load)


def spoiled(expected, spoil):
    def launch(operands, allocate):
        outs = right_launch(expected.site)(operands, allocate)
        spoil(outs[-1])
        return outs

    return expected.check(launch)


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("form", FORMS)
def test_right_results_pass_and_zeros_fail(form, epilogue):
    expected = expect(form, epilogue)
    assert expected.check(right_launch(expected.site)) is None
    assert "outside" in spoiled(expected, torch.Tensor.zero_)
    assert "outside" in expected.check(expected.allocate_outputs)
    assert not expected.damaged


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_product_that_was_rounded_once_passes(epilogue):
    expected = expect("dense", epilogue)

    def launch(operands, allocate):
        acc = (operands.a.double() @ operands.b.double()).bfloat16().float()
        return evaluate(expected.site.graph, acc, operands.captures, operands.scalars)

    assert expected.check(launch) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_exact_product_passes_and_one_missing_term_fails(dtype):
    expected = expect("dense", dtype=dtype)
    a, b = expected.operands.a.double(), expected.operands.b.double()
    kind = expected.operands.a.dtype
    assert expected.check(lambda *_: [(a @ b).to(kind)]) is None
    assert expected.check(lambda *_: [(a[:, :-1] @ b[:-1]).to(kind)])


@pytest.mark.parametrize(("epilogue", "scale"), [("none", 1), ("none", 1e-6), ("tiny", 1)])
def test_the_tolerance_follows_the_scale_of_the_output(epilogue, scale):
    expected = expect("ragged_m", epilogue, scale=scale)
    assert spoiled(expected, lambda out: None) is None
    assert spoiled(expected, torch.Tensor.zero_)
    assert spoiled(expected, lambda out: out.mul_(1.04))


@pytest.mark.parametrize(
    ("form", "group", "index"),
    [
        ("ragged_m", 2, slice(13, 14)),
        ("ragged_n", 2, (slice(None), slice(13, 14))),
        ("ragged_k", 2, 2),
        ("batched", 3, 3),
    ],
)
@pytest.mark.parametrize("chunk", [1 << 25, 100])
def test_one_wrong_group_is_named(monkeypatch, form, group, index, chunk):
    monkeypatch.setattr(check, "CHUNK_ELEMENTS", chunk)
    expected = expect(form)
    assert spoiled(expected, lambda out: None) is None
    assert f"group {group}:" in spoiled(expected, lambda out: out[index].mul_(1.1))


@pytest.mark.parametrize("epilogue", ["none", "tiny"])
def test_the_weight_gradient_of_an_empty_group_is_exactly_zero(epilogue):
    assert "group 1:" in spoiled(
        expect("ragged_k", epilogue), lambda out: out[1, 7, 7].fill_(1e-30)
    )


def test_rows_past_the_last_offset_may_hold_anything():
    expected = expect("ragged_m")
    assert spoiled(expected, lambda out: out[36:].fill_(torch.nan)) is None
    assert spoiled(expected, lambda out: out[35:].fill_(torch.nan))


@pytest.mark.parametrize("offset", [-1, 40 * 40])
def test_a_write_next_to_the_output_is_damage(offset):
    expected = expect("dense")

    def stray(out):
        out.as_strided((), (), out.storage_offset() + offset).fill_(torch.nan)

    assert "wrote outside" in spoiled(expected, stray)
    assert expected.damaged


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda out: [], "0 outputs"),
        (lambda out: [out.float()], "float32"),
        (lambda out: [out[1:]], "shape"),
        (lambda out: [out.T.contiguous().T], "strides"),
    ],
)
def test_a_wrong_layout_is_named(change, fault):
    expected = expect("dense")
    assert fault in expected.check(lambda *args: change(*right_launch(expected.site)(*args)))


def test_the_reference_ignores_autocast_and_restores_the_precision():
    before = torch.backends.cuda.matmul.fp32_precision
    with torch.autocast(DEVICE.type):
        expected = expect("dense", dtype="float32")
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert expected.check(right_launch(expected.site)) is None


@pytest.mark.parametrize(
    ("bucket", "ends"), [(1, {1}), (2, {2}), (6, {5, 6}), (4096, {3073, 4096})]
)
@pytest.mark.parametrize(("form", "groups"), [("dense", 1), ("ragged_m", 1), ("ragged_k", 9)])
def test_edge_loads_are_at_both_ends_and_have_rows(form, groups, bucket, ends):
    loads = edge_loads(Problem(contiguous_site(form, "float16", 8, 8, 8, groups), bucket))
    assert {load.rows for load in loads} == ends
    assert all(load.live_rows > 0 for load in loads)


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        (lambda it: it.b, "operand b"),
        (lambda it: it.offs, "the offsets"),
        (lambda it: it.captures[0], "captured tensor 0"),
        (lambda it: it.added, "operand added"),
    ],
)
def test_a_change_to_any_operand_is_named_even_in_a_field_added_later(pick, name):
    known = expect("ragged_m", "bias_tanh")
    wider = collections.namedtuple("Wider", [*known.operands._fields, "added"])
    operands = wider(*known.operands, torch.ones(4, device=DEVICE))
    expected = Expected(known.site, operands, known.load)
    assert expected.check_inputs() is None
    pick(operands).add_(1)
    assert expected.check_inputs() == f"modified {name}"
