"""The maximum and the sum of a wide log-softmax come from the epilogue of the GEMM before it."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from gemmtune.compile.log_softmax import partial_sums
from gemmtune.compile.rewrite import rewrite
from gemmtune.compile.sizes import Sizes
from gemmtune.core.problem import Load
from gemmtune.torch_compat.compile import CONVERT, SOFTMAX_SUMS
from support.contract import assert_right
from support.graphs import assert_like_eager, compiled, tensor
from support.kernels import KERNELS, site_of
from support.products import DEVICE

WORDS = 1064  # the last block is short


def log_softmax(logits):
    """As Inductor writes it, which it does only on a GPU."""
    wide = CONVERT(logits, torch.float32)
    most, total = SOFTMAX_SUMS(wide, -1)
    return wide - most - total.log()


def chosen(x, w, labels):
    logits = F.linear(x, w)
    return logits, log_softmax(logits).gather(-1, labels)


def rewritten(function, *arguments):
    module = make_fx(function, tracing_mode="fake")(*arguments)
    rewrite(module.graph, Sizes(module), all_dynamic=False)
    module.graph.lint()
    is_fused = all(node.target is not SOFTMAX_SUMS for node in module.graph.nodes)
    return torch.fx.Interpreter(module).run(*arguments), is_fused


def arguments(*rows):
    return tensor(*rows, 16) * 8, tensor(WORDS, 16), torch.randint(WORDS, (*rows, 1), device=DEVICE)


@pytest.mark.parametrize(("rows", "family"), [((6,), "triton"), ((2, 3), "library")])
def test_the_sums_are_those_of_the_stored_logits(monkeypatch, rows, family):
    monkeypatch.setenv("GEMMTUNE_KERNEL", family)
    x, w, labels = arguments(*rows)
    (logits, found), is_fused = rewritten(chosen, x, w, labels)
    assert is_fused
    torch.testing.assert_close(logits, F.linear(x, w))
    torch.testing.assert_close(found, logits.float().log_softmax(-1).gather(-1, labels))


def test_infinite_logits_give_what_eager_does():
    x, w, labels = arguments(3)
    x[:, 0], w[:128, 0] = torch.tensor([1, -1, 0]), -torch.inf  # -inf, inf and NaN
    (_, found), is_fused = rewritten(chosen, x, w, labels.clamp(min=128))
    assert is_fused
    _, wanted = chosen(x, w, labels.clamp(min=128))
    assert wanted.isfinite().flatten().tolist() == [True, False, False]
    torch.testing.assert_close(found, wanted, equal_nan=True, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, labels: log_softmax(x @ w.T),
        lambda x, w, labels: log_softmax(x @ w.T).mean(-1),
        lambda x, w, labels: log_softmax((x @ w.T).view(-1, 8)).gather(-1, labels % 8),
        lambda x, w, labels: SOFTMAX_SUMS(CONVERT(x @ w.T, torch.float32), 0),
    ],
    ids=["stored", "smoothed", "of parts of rows", "of columns"],
)
def test_any_other_softmax_is_left_to_inductor(function):
    assert not rewritten(function, *arguments(6))[1]


@pytest.mark.gpu
@pytest.mark.hopper
def test_cross_entropy_trains_as_in_eager(graphs):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    x, w, labels = tensor(200, 64, grad=True), tensor(8000, 64, grad=True), arguments(200)[2][:, 0]
    assert_like_eager(compiled(loss), loss, x, w, labels)
    assert len(graphs.fused()) == 1


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_takes_the_epilogue(name):
    site = site_of("dense", n=328, k=64, epilogue=partial_sums("bfloat16"))
    assert_right(KERNELS[name], site, Load(70))
