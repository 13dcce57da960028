import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from gemmtune.compile import fusion
from gemmtune.compile.rewrite import rewrite
from gemmtune.compile.sizes import Sizes
from support.graphs import (
    assert_like_eager,
    compiled,
    expert_arguments,
    experts,
    logged,
    offsets,
    results,
    tensor,
)


def check(function, *arguments, **options):
    assert_like_eager(compiled(function, **options), function, *arguments)


PRODUCTS = {
    "mm": (torch.mm, [(24, 16), (16, 32)]),
    "bmm": (torch.bmm, [(3, 24, 16), (3, 16, 32)]),
    "linear": (F.linear, [(3, 8, 16), (32, 16), (32,)]),
    "addmm": (lambda *t: torch.addmm(*t, alpha=0.5, beta=-2), [(24, 32), (24, 16), (16, 32)]),
    "baddbmm": (torch.baddbmm, [(3, 1, 32), (3, 24, 16), (3, 16, 32)]),
    "ragged_m": (lambda a, b, o: torch._grouped_mm(a, b.mT, o), [(24, 16), (3, 32, 16), None]),
    "ragged_n": (lambda a, b, o: torch._grouped_mm(a, b.mT, o), [(3, 32, 16), (24, 16), None]),
    "ragged_k": (lambda a, b, o: torch._grouped_mm(a.mT, b, o), [(24, 16), (24, 32), None]),
    "stacked": (lambda a, b: torch._grouped_mm(a, b), [(3, 24, 16), (3, 16, 32)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_are_replaced(graphs, name):
    function, shapes = PRODUCTS[name]
    arguments = [tensor(*shape, grad=True) if shape else offsets(8, 8, 24) for shape in shapes]
    check(lambda *tensors: function(*tensors), *arguments)
    assert (len(graphs.ops()), graphs.left()) == (3, [])


def test_a_bias_with_beta_zero_is_not_read(graphs):
    bias = tensor(32) * float("nan")
    check(lambda *t: torch.addmm(*t, beta=0), bias, tensor(24, 16), tensor(16, 32))
    assert len(graphs.ops()) == 1


def test_operands_with_no_unit_stride_are_copied(graphs):
    check(lambda a, b: a[:, ::2] @ b.expand(16, 32), tensor(24, 32), tensor(1, 1))
    assert (len(graphs.ops()), graphs.left()) == (1, [])


def test_halves_that_are_stacked_are_interleaved(graphs):
    def function(x, w):
        return torch.stack((x @ w).chunk(2, -1), -1).flatten(-2)

    check(function, tensor(24, 16), tensor(16, 32))


@pytest.mark.parametrize("other", [lambda r: r.expand(3, 8, 32), torch.sigmoid])
def test_a_sum_has_as_many_terms_as_in_the_graph(graphs, other):
    def function(x, w, r):
        return ((x @ w).amax(-1, keepdim=True) * other(r)).sum(-1)

    check(function, tensor(3, 8, 16).float(), tensor(16, 32).float(), tensor(3, 8, 1).float())


COMPARED = {
    "abs-max": lambda y: y.float().abs().amax(-1),
    "after a kink": lambda y: (y.relu(), y.relu().float().amax(-1)),
    "logsumexp": lambda y: (y.float() * 64).logsumexp(-1),
}


@pytest.mark.parametrize("name", COMPARED)
def test_a_reduction_agrees_with_the_saved_product_that_its_gradient_reads(graphs, name):
    # Small integers sum exactly in fp32, in any order, and most of the sums do not fit bfloat16.
    x, w = ((tensor(*shape) * 32).round() / 16 for shape in ((48, 64), (64, 32)))
    check(lambda x, w: COMPARED[name](x @ w), x, w.requires_grad_())
    assert graphs.fused()


def test_a_maximum_of_computed_values_is_left_to_inductor_with_its_gradient(graphs):
    x, w = tensor(48, 64), tensor(64, 32, grad=True)
    (gradient,) = results(compiled(lambda x, w: F.gelu(x @ w).float().amax(-1)), x, w)[1:]
    assert "amax" in [node.name for node in graphs[0].graph.nodes]
    assert gradient.isfinite().all()


FUSED = {
    "gelu": lambda x, w, v, r: F.gelu(F.linear(x, w, v)),
    "tanh gelu": lambda x, w, v, r: F.gelu(x @ w.T, approximate="tanh"),
    "residual": lambda x, w, v, r: r + 0.5 * F.linear(x, w) * v.view(1, 1, -1),
    "two results": lambda x, w, v, r: ((y := F.linear(x, w)).relu(), y.float().square()),
    "masked": lambda x, w, v, r: F.linear(x, w).masked_fill(r > 0, -3.0),
    "column": lambda x, w, v, r: F.linear(x, w) * r[..., :1].contiguous().sum(-1, keepdim=True),
    "swiglu": lambda x, w, v, r: F.silu(F.linear(x, w)) * F.linear(r[..., :16], w),
}


@pytest.mark.parametrize("name", FUSED)
def test_pointwise_work_before_a_store_is_fused(graphs, name):
    check(FUSED[name], tensor(3, 8, 16), tensor(32, 16), tensor(32), tensor(3, 8, 32))
    assert len(graphs.fused()) == 1
    assert [name for name in graphs.pointwise() if "clone" not in name] == []


def gated(x, w, down):
    gate, up = F.linear(x, w).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, down)


def interleaved(x, w, down):
    h = F.linear(x, w)
    return F.linear(h[..., ::2].sigmoid() * h[..., 1::2], down)


def normed(x, w, down):
    heads = F.linear(x, w).unflatten(-1, (-1, 16)).float()
    return (heads * heads.square().mean(-1, keepdim=True).rsqrt()).flatten(-2).bfloat16()


def summed(x, w, down):
    return F.linear(x, w).relu().unflatten(-1, (-1, 16)).float().sum(-1)


@pytest.mark.parametrize(
    ("function", "leading"),
    [(gated, (24,)), (gated, (3, 8)), (interleaved, (3, 8)), (normed, (3, 8)), (summed, (24,))],
)
def test_gates_and_reductions_are_fused_where_a_kernel_takes_them(
    graphs, function, leading, monkeypatch
):
    x, w, down = tensor(*leading, 16), tensor(64, 16), tensor(16, 32)
    with monkeypatch.context() as patch:
        patch.setattr(fusion.TritonKernel, "declines", lambda *_: "not today")
        check(function, x, w, down)
    assert graphs.fused() == []
    monkeypatch.setattr(fusion, "check_kernels", lambda site, on_gpu: None)
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compiler.reset()
        graphs.clear()
        check(function, x, w, down)
        assert (len(graphs.fused()), graphs.pointwise()) == (1, [])
        check(function, x.requires_grad_(), w.requires_grad_(), down)


def test_an_mlp_leaves_no_pointwise_kernel_in_either_direction(graphs):
    def mlp(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias)), down)

    shapes = [(3, 8, 16), (32, 16), (32,), (16, 32)]
    check(mlp, *(tensor(*shape, grad=True) for shape in shapes))
    assert (len(graphs.ops()), len(graphs.fused()), graphs.pointwise()) == (6, 2, [])


UNFUSED = {
    "before a reduction": lambda x, w, v: (F.linear(x, w.repeat(8, 1)) * 2).softmax(-1),
    "before an op with no rule": lambda x, w, v: torch.atan(F.linear(x, w) * 2),
    "product is read again": lambda x, w, v: ((y := F.linear(x, w)) + 1, y.cumsum(0), y.atan()),
    "cycle": lambda x, w, v: (y := F.linear(x, w)) - y.atan().mean(),
    "broadcast": lambda x, w, v: (
        F.linear(x, w) + v.view(2, 1, 1, -1).expand(2, 1, 1, 16).repeat(1, 1, 1, 2)
    ),
    "per batch": lambda x, w, v: F.linear(x, w) + x[:, :1, :1],
    "integers": lambda x, w, v: (F.linear(x, w) * 0).int() + 1,
    "random": lambda x, w, v: F.linear(x, w) * (torch.rand_like(v) < 2).view(-1, 1, 1, 1),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_saves_no_pass_or_does_not_fit_is_not_fused(graphs, name):
    check(UNFUSED[name], tensor(3, 8, 16), tensor(32, 16), tensor(32))
    assert (len(graphs.ops()), graphs.fused()) == (1, [])


@pytest.mark.parametrize("option", [{"epilogue_fusion": False}, {"emulate_precision_casts": True}])
def test_inductors_options_against_fusing_hold(graphs, option):
    check(lambda a, b: (a @ b).relu(), tensor(24, 16), tensor(16, 32), options=option)
    assert (len(graphs.ops()), graphs.fused()) == (1, [])


def test_the_tracer_decides_what_is_fused(graphs, monkeypatch):
    from gemmtune.kernels.epilogue import decompositions

    monkeypatch.setitem(decompositions.ARITHMETIC, "tan", lambda x: x("sin") / x("cos"))
    check(lambda a, b: torch.tan(a @ b / 16), tensor(24, 16), tensor(16, 32))
    assert (len(graphs.fused()), graphs.pointwise()) == (1, [])


def test_data_dependent_rows_compile_once(graphs):
    function = compiled(experts)
    for ends in ((8, 8, 24), (0, 40, 96), (0, 0, 8)):
        assert_like_eager(function, experts, *expert_arguments(ends, grad=True))
    assert (len(graphs), len(graphs.ops()), graphs.left()) == (2, 6, [])
    assert len(graphs.fused()) == 2
    assert function(*expert_arguments((0, 0, 0), grad=True)).shape == (0, 16)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})


@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamic_rows_add_no_guard(graphs, dynamic, monkeypatch):
    from gemmtune.compile import post_grad

    def block(x, w, bias, residual):
        return F.gelu(F.linear(x, w, bias)) + residual

    added, rewrite = [], post_grad.rewrite

    def spy(graph, sizes, *rest):
        before = len(sizes.shape_env.guards), sizes.shape_env.num_deferred_runtime_asserts
        rewrite(graph, sizes, *rest)
        added.append(
            (len(sizes.shape_env.guards), sizes.shape_env.num_deferred_runtime_asserts) != before
        )

    monkeypatch.setattr(post_grad, "rewrite", spy)
    # On a GPU, Inductor may pad the 15 rows if that times faster, and nothing fuses past its slice.
    function = compiled(block, dynamic=dynamic, options={"shape_padding": False})
    for batch, tokens in ((3, 5), (4, 7), (2, 100), (9, 9)):
        x, residual = tensor(batch, tokens, 16), tensor(batch, tokens, 32)
        assert_like_eager(function, block, x, tensor(32, 16), tensor(32), residual)
    assert added == [False] * (1 if dynamic else 2)
    assert (len(graphs.fused()), graphs.pointwise()) == (len(graphs), [])


def test_gemms_in_branches_and_checkpoints_are_replaced(graphs):
    def function(x, w, flag):
        y = checkpoint(lambda x: (x @ w).sigmoid(), x, use_reentrant=False)
        return torch.cond(flag, lambda y: (y @ w).relu(), lambda y: y @ w, (y,))

    ours = compiled(function)
    for flag in (True, False):
        x, w = tensor(24, 16, grad=True), tensor(16, 16, grad=True)
        assert_like_eager(ours, function, x, w, torch.tensor(flag))
    assert (len(graphs.ops()) >= 9, graphs.left()) == (True, [])


def test_gemms_in_a_nested_region_are_replaced(graphs):
    layer = torch.compiler.nested_compile_region(lambda x, w: (x @ w).relu())
    check(lambda x, w: layer(layer(x, w), w), tensor(24, 16), tensor(16, 16))
    assert (bool(graphs.fused()), graphs.left()) == (True, [])


def test_an_input_that_is_changed_in_place_is_read_in_time(graphs):
    def function(x, w, state):
        y = x @ w + state
        state.mul_(2)
        return y * state

    x, w, state = tensor(24, 16), tensor(16, 32), tensor(24, 32)
    theirs = state.clone()
    torch.testing.assert_close(
        compiled(function)(x, w, state), function(x, w, theirs), atol=0.1, rtol=0.05
    )
    assert torch.equal(state, theirs)


@pytest.mark.parametrize("shape", [(3, 24, 16), (24, 16)])
def test_a_gemm_whose_other_sizes_change_is_left_with_a_reason(graphs, caplog, shape):
    check(lambda q: q @ q.mT, tensor(*shape), dynamic=True)
    assert (graphs.ops(), len(graphs.left())) == ([], 1)
    assert "may change, and only the rows can" in logged(caplog, "left to Inductor")[0]


def test_a_batch_of_outer_products_is_left_with_a_reason(graphs, caplog):
    check(torch.bmm, tensor(2, 16, 1), tensor(2, 1, 24))
    assert not graphs.ops()
    # Newer versions of Inductor make a multiplication of it before the pass sees it.
    assert len(logged(caplog, "outer products")) == len(graphs.left())


def test_a_dtype_with_no_kernel_is_left_with_a_reason(graphs, caplog):
    check(lambda a: a @ a.T, tensor(24, 16, dtype=torch.float64))
    assert "float64" in logged(caplog, "left to Inductor")[0]


def test_a_fault_in_planning_leaves_the_gemm_whole(graphs, monkeypatch, caplog):
    monkeypatch.setattr(fusion, "_following", lambda node: [][0])
    check(lambda a, b: (a @ b).relu(), tensor(24, 16), tensor(16, 32))
    assert len(graphs.left()) == len(logged(caplog, "left to Inductor")) == 1


@pytest.mark.parametrize(("k", "is_fused"), [(4096, True), (28672, False)])
def test_a_long_product_stays_in_cublas_if_its_epilogue_saves_little(k, is_fused):
    shapes = (8192, k), (k, 4096), (8192, 4096)
    with FakeTensorMode():
        tensors = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        module = make_fx(lambda a, b, c: a @ b * c)(*tensors)
        rewrite(module.graph, Sizes(module), all_dynamic=False)
    (op,) = module.graph.find_nodes(op="call_function", target=torch.ops.gemmtune.mm.default)
    assert bool(op.args[2]) == is_fused
