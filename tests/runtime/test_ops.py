import itertools
import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import gemmtune
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.runtime import winners
from support.products import (
    DEVICE,
    FORMS,
    assert_near,
    live,
    multiply,
    offsets,
    operands,
    randn,
    reference,
)


@pytest.fixture
def launched(monkeypatch):
    """The site, row count and operands of each launch."""
    calls, launch_for = [], winners.launch_for

    def spy(site, rows, *rest):
        launch = launch_for(site, rows, *rest)
        return lambda given, allocate: calls.append((site, rows, given)) or launch(given, allocate)

    monkeypatch.setattr(winners, "launch_for", spy)
    return calls


@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_layout(form, flips, launched):
    a, b, offs = operands(form, flips=flips)
    assert_near(live(multiply(a, b, offs), form), reference(a, b, offs))
    ((site, rows, _),) = launched
    assert (site.form, rows, site.aligned) == (form, 24, True)
    assert (site.a_major, site.b_major) == ("m" if flips[0] else "k", "k" if flips[1] else "n")


@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("form", FORMS)
def test_an_epilogue_with_every_kind_of_capture(form, kernel, launched):
    a, b, offs = operands(form)
    captured = randn(), randn(24), randn(24, 1, dtype=torch.float32), randn(24, 24), randn(24) > 0

    def epilogue(acc, tensors=captured):
        scalar, row, column, full, keep = tensors
        hidden = F.gelu(acc * scalar + row) * column + 0.5 * full
        return hidden.masked_fill(~keep, 0), acc

    got = multiply(a, b, offs, epilogue, kernel)
    expected = epilogue(reference(a, b, offs), [live(tensor, form) for tensor in captured])
    assert [out.dtype for out in got] == [torch.float32, torch.bfloat16]
    for out, wanted in zip(got, expected, strict=True):
        assert_near(live(out, form), wanted)
    extents = [capture.extent for capture in launched[0][0].epilogue.captures]
    assert sorted(extents) == ["column", "full", "row", "row", "scalar"]


def test_the_epilogue_sees_the_unrounded_product():
    a, b = (torch.tensor(x, device=DEVICE).bfloat16() for x in ([[256.0, 1.0]], [[1.0], [1.0]]))
    assert gemmtune.mm(a, b, lambda acc: acc - 256).item() == 1


def test_captured_values_are_read_on_each_call():
    a, b, _ = operands("dense")
    bias = randn(24)
    for scale in (1.0, -3):
        bias.add_(1)
        got = gemmtune.mm(a, b, lambda acc, scale=scale: acc * scale + bias)
        assert_near(got, reference(a, b, None) * scale + bias)


@pytest.mark.parametrize("kernel", [None, "triton"])
def test_views_are_not_copied_and_misaligned_ones_are_their_own_site(kernel, launched):
    wide, b, bias = randn(24, 64), randn(24, 24), randn(64)
    calls = [
        (wide[:, 8:32], bias[8:32], True),
        (wide[:, 1:25], bias[8:32], False),
        (randn(24, 27)[:, :24], bias[8:32], False),
        (wide[:1, :24].expand(24, 24), bias[8:32], False),
        (wide[:, 8:32], bias[1:25], False),
        (wide[:, 8:32], bias[:48:2], False),
    ]
    for a, row, aligned in calls:
        got = gemmtune.mm(a, b, lambda acc, row=row: acc + row, kernel=kernel)
        assert_near(got, reference(a, b, None) + row)
        site, _, given = launched[-1]
        assert (site.aligned, given.a is a, given.captures[0] is row) == (aligned, True, True)


@pytest.mark.parametrize("stride", [1, 3, 24])
def test_one_row_is_the_same_site_as_two_whatever_its_stride(stride, launched):
    w = randn(3, 16, 24).mT
    for rows in (1, 2):
        x = randn(rows, 24).as_strided((rows, 24), (stride if rows == 1 else 24, 1))
        residual, offs = randn(rows, 16), offsets([0, rows, rows])
        expected = reference(x, w, offs)
        assert_near(gemmtune.grouped_mm(x, w, offs), expected)
        assert_near(multiply(x, w, offs, lambda acc, r=residual: acc + r), expected + residual)
        assert_near(gemmtune.grouped_mm(x.T, residual, offs), reference(x.T, residual, offs))
        assert_near(gemmtune.mm(x.T, residual), reference(x.T, residual, None))
    sites = [call[0] for call in launched]
    assert sites[:4] == sites[4:]


@pytest.mark.parametrize("form", FORMS[1:])
def test_rows_are_padded_as_in_torch(form):
    a, b, offs = operands(form, n=12, k=16, ends=[0, 8, 8])
    cpu = [None if tensor is None else tensor.cpu() for tensor in (a, b, offs)]
    out = gemmtune.grouped_mm(a, b, offs)
    assert out.stride() == torch._grouped_mm(*cpu).stride()
    assert_near(live(out, form, 8), reference(a, b, offs))


@pytest.mark.parametrize("axis", "mnk")
@pytest.mark.parametrize("form", FORMS)
def test_a_size_of_zero(form, axis):
    a, b, offs = operands(form, ends=[0, 0, 0], **{axis: 0})
    out = multiply(a, b, offs, lambda acc: acc + 2)
    groups = (3,) if form in ("batched", "ragged_k") else ()
    assert out.shape == (*groups, a.shape[-2], b.shape[-1])
    assert (out == 2).all()


def test_no_groups():
    a, b, offs = operands("ragged_k", ends=[])
    assert gemmtune.grouped_mm(a, b, offs).shape == (0, 24, 24)


@pytest.mark.parametrize("groups", [33, 1023, 1024])
def test_many_groups(groups):
    a, b, offs = operands("ragged_m", m=groups, n=8, k=8, ends=range(1, groups + 1))
    assert_near(gemmtune.grouped_mm(a, b, offs), reference(a, b, offs))


@pytest.mark.parametrize(
    ("make_a", "captured", "form"),
    [
        (lambda: randn(2, 5, 24), (16,), "dense"),
        (lambda: randn(2, 5, 24), (1, 1, 16), "dense"),
        (lambda: randn(2, 5, 32)[..., :24], (2, 5, 16), "dense"),
        (lambda: randn(2, 3, 5, 24), (2, 3, 5, 1), "dense"),
        (lambda: randn(2, 7, 24)[:, :1], (16,), "dense"),
        (lambda: randn(2, 7, 24)[:, :5], (16,), "batched"),
        (lambda: randn(2, 5, 24), (2, 1, 16), "batched"),
        (lambda: randn(2, 5, 24), (5, 16), "batched"),
    ],
)
def test_leading_axes_fold_when_that_is_a_view(make_a, captured, form, launched):
    a, b, extra = make_a(), randn(24, 16), randn(*captured)
    assert_near(gemmtune.mm(a, b, lambda acc: acc + extra), reference(a, b, None) + extra)
    ((site, _, given),) = launched
    assert (site.form, given.a.data_ptr(), given.b.data_ptr()) == (form, a.data_ptr(), b.data_ptr())


@pytest.mark.parametrize("shapes", [((5, 8), (3, 8, 8)), ((3, 5, 8), (1, 8, 8))])
def test_a_batch_broadcasts(shapes):
    a, b = (randn(*shape) for shape in shapes)
    assert_near(gemmtune.mm(a, b), reference(a, b, None))


def test_what_cannot_be_fused_runs_unfused_unless_a_kernel_is_forced():
    a, b, _ = operands("dense")
    assert_near(gemmtune.mm(a, b, lambda acc: acc.cumsum(-1)), reference(a, b, None).cumsum(-1))
    with pytest.raises(UnsupportedError, match="cumsum"):
        gemmtune.mm(a, b, lambda acc: acc.cumsum(-1), kernel="library")


def test_an_epilogue_may_call_an_op_on_the_product():
    a, b, _ = operands("dense")
    got = gemmtune.mm(a, b, lambda acc: gemmtune.mm(acc.relu(), b))
    assert_near(got, reference(reference(a, b, None).relu(), b, None))


X, W, ENDS = (8, 16), (2, 16, 8), [4, 8]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemmtune.mm(randn(*X), randn(*X)), "K is 16 in one and 8"),
        (lambda: gemmtune.mm(randn(*X), randn(*X), F.relu), "K is 16 in one and 8"),
        (lambda: gemmtune.mm(randn(16), randn(16, 8), F.relu), "2-D"),
        (lambda: gemmtune.mm(randn(3, *X), randn(*W)), "same batch size"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8).half()), "cast one"),
        (lambda: gemmtune.mm(randn(8, 8).double(), randn(8, 8).double(), F.relu), "float64"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8).to("meta")), "one device"),
        (lambda: gemmtune.mm(randn(8, 32)[:, ::2], randn(16, 8)), r"a\.contiguous"),
        (lambda: gemmtune.mm(randn(*X).to_sparse(), randn(16, 8)), "strided"),
        (lambda: gemmtune.mm(randn(2, 3, *X)[:, :2], randn(16, 8)), "reshape"),
        (lambda: gemmtune.mm([[1.0]], randn(1, 1)), "two tensors"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8), "relu"), "pass a function"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8), kernel="cublas"), "triton, cute, library"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8), randn(7).add), "broadcast"),
        (lambda: gemmtune.mm(randn(*X), randn(16, 8), randn(8).to("meta").add), "move"),
        (lambda: gemmtune.grouped_mm(randn(8, 32), randn(*W), offsets(ENDS)), "K is 32"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W)), "need no offs"),
        (lambda: gemmtune.grouped_mm(randn(2, *X), randn(*W), offsets(ENDS)), "must be 2-D"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), ENDS), "offs is a list"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), offsets(ENDS).long()), "int32"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), offsets([ENDS])), "1-D"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), offsets([0, 4, 8])), "no leading 0"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), offsets([4] * 4)[::2]), "contiguous"),
        (lambda: gemmtune.grouped_mm(randn(*X), randn(*W), offsets(ENDS).to("meta")), "move offs"),
    ],
)
def test_bad_input_gets_one_line(call, message):
    with pytest.raises(InputError, match=message) as caught:
        call()
    assert "\n" not in str(caught.value)


def test_torch_logs_nothing_beside_the_error_for_a_misfit(monkeypatch, caplog):
    monkeypatch.setattr(
        logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler]
    )
    limit = randn(X[0], 7)
    with pytest.raises(InputError, match="does not broadcast"):
        gemmtune.mm(randn(*X), randn(16, 8), lambda y: y.chunk(2, -1)[0].maximum(limit))
    assert not caplog.records


@pytest.mark.parametrize("ends", [[6, 4], [4, 9], [-1, 8]])
def test_offsets_on_the_cpu_are_checked_on_every_call(ends):
    a, b = randn(*X).cpu(), randn(*W).cpu()
    gemmtune.grouped_mm(a, b, offsets(ENDS).cpu())
    with pytest.raises(InputError, match="running sum"):
        gemmtune.grouped_mm(a, b, offsets(ends).cpu())


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        plain = torch.randn(8, 8)
        sharded = DTensor.from_local(plain, init_device_mesh("cpu", (1,)), [Replicate()])
        for a, b, epilogue in ((sharded, plain, None), (plain, plain, lambda acc: acc + sharded)):
            with pytest.raises(UnsupportedError, match=r"DTensor.*to_local"):
                gemmtune.mm(a, b, epilogue)
    finally:
        dist.destroy_process_group()


def test_meta_tensors_give_shapes():
    a, b, offs = (tensor.to("meta") for tensor in operands("ragged_k"))
    assert gemmtune.grouped_mm(a, b, offs, F.relu).shape == (3, 24, 24)


@pytest.mark.parametrize("form", FORMS)
def test_the_flop_counter_counts_forward_and_backward(form):
    a, b, offs = operands(form, n=32, k=40)
    with FlopCounterMode(display=False) as counter:
        multiply(a.requires_grad_(), b.requires_grad_(), offs, F.relu).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 24 * 32 * 40 * (3 if form == "batched" else 1)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=300)


def test_importing_the_package_imports_no_torch():
    python("import sys, gemmtune; assert 'mm' in dir(gemmtune) and 'torch' not in sys.modules")


def test_disable_runs_stock_torch_and_the_ops_import_nothing_heavy():
    python(
        """
import sys, torch, gemmtune
from gemmtune.runtime import winners
a, b, offs = torch.randn(8, 8), torch.randn(2, 8, 8), torch.tensor([4, 8], dtype=torch.int32)
assert torch.equal(gemmtune.mm(a, a, torch.relu, kernel="cute"), (a @ a).relu())
assert torch.equal(gemmtune.grouped_mm(a, b, offs), torch._grouped_mm(a, b, offs))
assert not winners.site_states()
gemmtune.runtime.ops.DISABLED = False
gemmtune.mm(a, a, torch.relu)
assert winners.site_states() and not torch.cuda.is_initialized()
heavy = {"sqlalchemy", "optuna", "fastapi", "prometheus_client", "torch._dynamo"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
""",
        GEMMTUNE_DISABLE="1",
    )


@pytest.mark.parametrize(
    "code",
    [
        """
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    gemmtune.mm(a, a)
assert counter.get_total_flops() == 1024
""",
        """
f = torch.compile(lambda a: gemmtune.mm(a, a, torch.relu), backend="eager", fullgraph=True)
torch.testing.assert_close(f(a), (a @ a).relu())
""",
    ],
    ids=["counted", "compiled"],
)
def test_the_call_that_imports_the_ops_may_be(code):
    python("import torch, gemmtune; a = torch.randn(8, 8)" + code)


def test_operands_that_do_not_fit_are_named_before_a_gate_is_blamed():
    def gate(acc):
        return acc.chunk(2, -1)[0] * acc.chunk(2, -1)[1]

    with pytest.raises(InputError, match="pass two 2-D or two 3-D tensors"):
        gemmtune.mm(randn(2, 2, 16, 16), randn(2, 16, 16), gate, kernel="library")
