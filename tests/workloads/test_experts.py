import pytest
import torch

from gemmtune import Scaled
from gemmtune.core.epilogue import WHOLE, blocks_in
from gemmtune.core.scaling import Scaling
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import Tensors, taken_apart
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import GPT_OSS, ExpertStyle, Model


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("hidden", "inner"), [(64, 48), (64, 44), (64, 42), (60, 48)])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("style", [ExpertStyle(), ExpertStyle("relu2"), GPT_OSS])
def test_the_planned_sites_are_those_that_the_layer_runs(style, grouped, hidden, inner):
    model = Model("m", hidden, inner, experts=4, top_k=2, style=style)
    width = inner if style.activation == "relu2" else 2 * inner
    shapes = [(width, hidden), (hidden, inner)]
    weights = [empty(4, k, n).mT if style.transposed else empty(4, n, k) for n, k in shapes]
    biases = [empty(4, n) if style.biased else None for n, _ in shapes]
    if grouped:
        call = Tensors(
            empty(32, hidden), *weights, None, *biases, None, empty(4, dtype=torch.int32)
        )
    else:
        ids = empty(16, 2, dtype=torch.int64)
        call = Tensors(empty(16, hidden), *weights, empty(16, 2), *biases, ids, None)
    options = Options(style.activation, (), style.interleaved, None)
    needs = [tensor is not None for tensor in call[:6]]
    ran = sites_of(call, options, False) + sites_of(call, options, True)
    ran += sites_of(call, options, True, needs)
    planned = layer_sites(model, "bfloat16", backward=True, grouped=grouped)
    assert set(planned.values()) == set(ran)


@pytest.mark.parametrize(
    ("scaling", "hidden", "inner", "paired"),
    [
        (Scaling(128, 128), 384, 256, False),
        (Scaling(128, 128), 128, 128, False),
        (Scaling(128, 128), 200, 192, True),
        (Scaling(64, 64, "float8_e8m0fnu"), 256, 192, False),
        (Scaling(1, WHOLE), 384, 96, False),
        (Scaling(WHOLE, WHOLE), 256, 160, True),
    ],
)
@pytest.mark.parametrize(("grouped", "dtype"), [(False, "bfloat16"), (True, "float16")])
def test_so_are_those_of_fp8_weights(scaling, hidden, inner, paired, grouped, dtype):
    def scaled(n, k):
        blocks = blocks_in(n, scaling.outer), blocks_in(k, scaling.depth)
        scale = empty(4, *blocks, dtype=getattr(torch, scaling.dtype))
        return Scaled(empty(4, n, k, dtype=torch.float8_e4m3fn), scale)

    first = (scaled(inner, hidden),) * 2 if paired else scaled(2 * inner, hidden)
    routing = empty(16, 2), None, None, empty(16, 2, dtype=torch.int64), None
    if grouped:
        routing = None, None, None, None, empty(4, dtype=torch.int32)
    x = empty(16, hidden, dtype=getattr(torch, dtype))
    call = taken_apart(x, first, scaled(hidden, inner), *routing)
    options = Options("swiglu", (), False, None)
    ran = sites_of(call, options, False) + sites_of(call, options, True)
    ran += sites_of(call, options, True, [True, False, False, not grouped])
    model = Model("m", hidden, inner, experts=4, top_k=2)
    planned = layer_sites(model, dtype, backward=True, grouped=grouped, scaling=scaling)
    assert set(planned.values()) == set(ran)
