"""Fusion changes nothing that a program defines."""

import math

import pytest
import torch
import torch.nn.functional as F

from support.graphs import compiled, offsets, results, tensor
from support.products import DEVICE, assert_near

pytestmark = pytest.mark.usefixtures("on_our_kernels")


def assert_like_eager(function, *arguments):
    ours = results(compiled(function), *arguments)
    for got, wanted in zip(ours, results(function, *arguments), strict=True):
        assert wanted.isfinite().all()
        assert_near(got, wanted)


def unused_rows(x, offs):
    return torch.arange(len(x), device=x.device)[:, None] >= offs[-1]


def test_masked_rows_past_the_last_offset_are_zero_and_stay_fused(graphs):
    def function(x, w, offs):
        unused = unused_rows(x, offs)
        return torch._grouped_mm(x.masked_fill(unused, 0), w, offs).masked_fill(unused, 0)

    x, w = torch.ones_like(tensor(32, 16)).requires_grad_(), torch.ones_like(tensor(2, 16, 16))
    y = compiled(function)(x, w, offsets(8, 16))
    y.backward(torch.ones_like(y))
    for got in (y, x.grad):
        assert got.tolist() == [[16] * 16] * 16 + [[0] * 16] * 16
    assert len(graphs.fused()) == 2


AFTER = {
    "filled": lambda y, dead: F.silu(y.masked_fill(dead, 1.5)),
    "two outputs": lambda y, dead: (y.masked_fill(dead, 0), y.masked_fill(dead, -1).float().exp()),
    "summed": lambda y, dead: y.masked_fill(dead, 1).float().sum(0),
    "summed the other way": lambda y, dead: y.masked_fill(dead, 1).float().sum(1),
    "a maximum": lambda y, dead: (y.abs() * -1).masked_fill(dead, 0).amax(),
    "cleaned": lambda y, dead: y.where(y == y, 0).clamp(-9, 9) * dead.logical_not(),
}


@pytest.mark.parametrize("name", AFTER)
@pytest.mark.parametrize("form", ["ragged_m", "ragged_n"])
def test_what_follows_a_mask(graphs, form, name):
    def function(a, b, offs):
        dead = torch.arange(32, device=a.device) >= offs[-1]
        dead = dead[:, None] if form == "ragged_m" else dead
        return AFTER[name](torch._grouped_mm(a, b.mT, offs), dead)

    shapes = [(32, 16), (2, 32, 16)]
    assert_like_eager(
        function, *(tensor(*s) for s in shapes[:: 1 if form == "ragged_m" else -1]), offsets(8, 16)
    )
    assert graphs.ops()


def test_rows_with_a_weight_of_zero_are_zero(graphs):
    weights = tensor(32, 1).index_fill(0, torch.arange(16, 32, device=DEVICE), 0)
    function = compiled(lambda x, w, offs: torch._grouped_mm(x, w, offs) * weights)
    assert (function(tensor(32, 16), tensor(2, 16, 16), offsets(8, 16))[16:] == 0).all()
    assert graphs.fused()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_experts_with_other_ranks_ids(graphs, family):
    transformers = pytest.importorskip("transformers", "5.17")
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    tokens, hidden, inner = (512, 256, 128) if DEVICE == "cuda" else (16, 32, 16)
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner}
    config = transformers.AutoConfig.for_model(family, num_local_experts=4, **sizes)
    config._experts_implementation = "grouped_mm"
    experts = (Qwen3MoeExperts if family == "qwen3_moe" else GptOssExperts)(config)
    experts.to(DEVICE, torch.bfloat16)._is_expert_parallel = True
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=hidden**-0.5)
    ids = torch.randint(0, 12, (tokens, 2), device=DEVICE).clamp(max=4)  # 4 is another rank's
    x, weights = tensor(tokens, hidden, grad=True), tensor(tokens, 2, grad=True)
    assert_like_eager(lambda *_: experts(x, ids, weights), x, weights, *experts.parameters())
    assert graphs.left() == []
    assert graphs.fused() or family == "gpt_oss"  # whose biases are gathered, which Inductor fuses


_library = torch.library.Library("gemmtune_test", "FRAGMENT")
_library.define("sigmoid(Tensor x) -> Tensor", tags=(torch.Tag.pointwise,))
_library.impl("sigmoid", lambda x: torch.sigmoid(1.702 * x), "CompositeExplicitAutograd")


@pytest.mark.parametrize("feeds", [True, False])
def test_another_librarys_op_is_not_torchs_of_the_same_name(graphs, feeds):
    def function(a, b, gate):
        if feeds:
            return (a @ b) * torch.ops.gemmtune_test.sigmoid(gate)
        return torch.ops.gemmtune_test.sigmoid(a @ b / 32) * 32

    ones = [torch.ones_like(tensor(32, 32)) for _ in range(3)]
    assert compiled(function)(*ones)[0, 0].item() == pytest.approx(27.07, abs=0.13)
    assert graphs.ops()


@pytest.mark.parametrize("function", [torch.addmm, torch.baddbmm])
def test_a_product_with_alpha_zero_is_left_to_torch(graphs, function):
    batch = (2,) * (function is torch.baddbmm)
    bias, a, b = (
        tensor(*s, dtype=torch.float32) for s in ((24,), (*batch, 20, 32), (*batch, 32, 24))
    )
    arguments = bias, a.fill_(math.nan), b
    got = compiled(lambda *t: function(*t, alpha=0))(*arguments)
    assert graphs.ops() == []
    if DEVICE == "cpu" and function is torch.addmm:
        assert torch.equal(got, bias.expand(20, 24))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_number_is_rounded_before_it_is_compared(graphs, as_tensor):
    number = torch.tensor(0.1, device=DEVICE) if as_tensor else 0.1

    def function(x, w, mask):
        return (x @ w).masked_fill(mask, 0.1) == number

    mask = tensor(24, 32) > 0
    assert compiled(function)(tensor(24, 16), tensor(16, 32), mask)[mask].all()
    assert graphs.fused()
