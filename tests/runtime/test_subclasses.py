"""A tensor subclass with ops of its own gets torch's op, and quantised values keep their scales."""

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.integrations.transformers import experts_forward
from gemmtune.runtime import winners
from support.products import DEVICE, assert_near, offsets, randn

DOUBLED_IN = ("matmul", "__matmul__", "_grouped_mm", "add")


class Doubling(torch.Tensor):
    """Stands for its values times 2, in a product or a sum."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") not in DOUBLED_IN:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*[2 * x if isinstance(x, cls) else x for x in args], **kwargs or {})


class Labelled(torch.nn.Parameter):
    label = "it only carries data"


def doubling(tensor):
    return (tensor / 2).as_subclass(Doubling)


@pytest.mark.parametrize("epilogue", [None, torch.tanh])
def test_an_operand(epilogue):
    x, w, experts, offs = randn(32, 16), randn(16, 16), randn(2, 16, 16), offsets([16, 32])

    def dense(w):
        return gemmtune.mm(x, w, epilogue)

    def grouped(experts):
        return gemmtune.grouped_mm(x, experts.transpose(1, 2), offs, epilogue)

    torch.compiler.reset()
    compiled = torch.compile(grouped, backend="eager")
    assert_near(dense(doubling(w)), dense(w))
    assert_near(grouped(doubling(experts)), grouped(experts))
    assert_near(compiled(doubling(experts)), grouped(experts))


def test_a_captured_tensor():
    x, w, bias = randn(8, 16), randn(16, 16), randn(16) * 8
    halved = doubling(bias)
    assert_near(gemmtune.mm(x, w, lambda acc: acc + halved), x @ w + bias)
    assert "subclass" in gemmtune.explain(x, w, lambda acc: acc + halved)


def test_a_forced_kernel_is_refused_with_the_way_out():
    x, w = randn(8, 16), doubling(randn(16, 16))
    assert "Doubling is a tensor subclass" in gemmtune.explain(x, w, torch.relu)
    with pytest.raises(UnsupportedError, match=r"Doubling is a tensor subclass.*leave kernel out"):
        gemmtune.mm(x, w, kernel="triton")


def test_a_subclass_that_changes_no_op_runs_our_kernels():
    x, w = randn(8, 16), Labelled(randn(16, 16))
    assert_near(gemmtune.mm(x, w, torch.relu, kernel="library"), (x @ w).relu())
    assert winners.site_states()


def layer_arguments():
    ids = torch.randint(0, 2, (16, 2), device=DEVICE)
    return randn(16, 16), randn(2, 32, 16) / 4, randn(2, 16, 16) / 4, ids, randn(16, 2)


def test_the_layer():
    x, up, down, *routing = layer_arguments()
    got = gemmtune.moe(x, doubling(up), doubling(down), *routing)
    assert not winners.site_states()
    assert_near(got, gemmtune.moe(x, up, down, *routing), 0.04)


def test_torchaos_fp8_experts_run_torchaos_gemm(monkeypatch):
    transformers = pytest.importorskip("transformers", "5.17")
    wrappers = pytest.importorskip("torchao.prototype.moe_training.tensor")
    from torchao.prototype.moe_training.config import Float8TrainingOpConfig
    from torchao.quantization import quantize_
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    calls = []

    def counted(a, b, offs, config):  # the real one needs a GPU
        calls.append(b.shape)
        return torch._grouped_mm(a, b, offs)

    monkeypatch.setattr(wrappers, "_quantize_then_scaled_grouped_mm", counted)
    config = transformers.Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=16, num_experts=2)
    config._experts_implementation = "gemmtune"
    x, up, down, *routing = layer_arguments()
    experts = Qwen3MoeExperts(config).to(x)
    experts.load_state_dict({"gate_up_proj": up, "down_proj": down})
    wanted = experts(x, *routing)
    quantize_(experts, Float8TrainingOpConfig(), filter_fn=lambda module, _: module is experts)
    assert_near(experts(x, *routing), wanted, 0.04)
    assert_near(gemmtune.moe(x, experts.gate_up_proj, experts.down_proj, *routing), wanted, 0.04)
    gemmtune.grouped_mm(x, experts.gate_up_proj.mT, offsets([8, 16]))
    assert len(calls) == 2 + 2 + 1


def test_an_activation_is_known_by_its_class_and_not_by_its_name():
    class SiLU(torch.nn.Module):
        def forward(self, x):
            return F.relu(x)

    transformers = pytest.importorskip("transformers", "5.17")
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = transformers.Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=16, num_experts=2)
    config._experts_implementation = "eager"
    x, up, down, *routing = layer_arguments()
    experts = Qwen3MoeExperts(config).to(x)
    experts.load_state_dict({"gate_up_proj": up, "down_proj": down})
    experts.act_fn = SiLU()
    assert_near(experts_forward(experts, x, *routing), experts(x, *routing), 0.04)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int32])
def test_no_error_advises_a_cast_that_drops_the_scales(dtype):
    x, up, down, *routing = layer_arguments()
    for call in (
        lambda: gemmtune.moe(x, up.to(dtype), down.to(dtype), *routing),
        lambda: gemmtune.moe(x.to(dtype), up, down, *routing),
        lambda: gemmtune.mm(x, up[0].mT.to(dtype)),
        lambda: gemmtune.grouped_mm(x, up.mT.to(dtype), offsets([8, 16]), torch.relu),
    ):
        with pytest.raises(InputError, match="a cast alone would drop the scales"):
            call()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("use", [torch.mul, lambda h, gain: F.prelu(h, gain[:1])])
def test_an_activation_that_captures_a_tensor_says_so_after_a_graph_break(use, inside):
    (x, up, down, *routing), gain = layer_arguments(), randn(16)

    def activation(h):
        if inside:
            torch._dynamo.graph_break()
        return use(F.glu(h), gain)

    def layer(x):
        torch._dynamo.graph_break()
        return gemmtune.moe(x, up, down, *routing, activation=activation)

    torch.compiler.reset()
    with pytest.raises(UnsupportedError, match="it captures a tensor"):
        torch.compile(layer, backend="eager")(x)
