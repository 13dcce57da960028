"""Compiling with the backend, and reading the graphs that it leaves."""

import torch
import torch.nn.functional as F

from gemmtune.compile.fx_to_epilogue import is_pointwise
from gemmtune.compile.gemm_nodes import is_gemm
from support.products import DEVICE


class Graphs(list):
    def nodes(self):
        parts = [p for module in self for p in module.modules() if hasattr(p, "graph")]
        return [node for part in parts for node in part.graph.nodes]

    def ops(self):
        return [n for n in self.nodes() if getattr(n.target, "namespace", "") == "gemmtune"]

    def fused(self):
        return [op for op in self.ops() if any(isinstance(a, str) and a for a in op.args)]

    def left(self):
        return [node for node in self.nodes() if is_gemm(node)]

    def pointwise(self):
        return [node.name for node in self.nodes() if is_pointwise(node)]


def compiled(function, **options):
    return torch.compile(function, backend="gemmtune", fullgraph=True, **options)


def tensor(*shape, dtype=torch.bfloat16, grad=False):
    return (torch.randn(shape, device=DEVICE) / 2).to(dtype).requires_grad_(grad)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def results(function, *arguments):
    """The outputs and, if they have any, the gradients of the arguments."""
    outs = function(*arguments)
    outs = list(outs) if isinstance(outs, tuple) else [outs]
    leaves = [a for a in arguments if getattr(a, "requires_grad", False)]
    if not leaves:
        return outs
    weights = [torch.linspace(-1, 2, o.numel()).view(o.shape).to(o) for o in outs]
    return outs + list(torch.autograd.grad(outs, leaves, weights))


def assert_like_eager(ours, function, *arguments):
    for got, wanted in zip(results(ours, *arguments), results(function, *arguments), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        error, scale = (got.float() - wanted.float()).norm(), wanted.float().norm()
        assert error <= scale * 0.02


def experts(x, count, up, down, offs):
    """An expert block whose rows depend on the data."""
    (rows,) = count.tolist()
    torch._check(rows >= 0)
    torch._check(rows <= x.shape[0])
    hidden = F.silu(torch._grouped_mm(x[:rows], up.mT, offs))
    return torch._grouped_mm(hidden, down.mT, offs)


def expert_arguments(ends=(8, 8, 24), grad=False):
    up, down = tensor(len(ends), 32, 16, grad=grad), tensor(len(ends), 16, 32, grad=grad)
    return tensor(96, 16, grad=grad), torch.tensor([ends[-1]]), up, down, offsets(*ends)


def logged(caplog, text):
    return [r.getMessage() for r in caplog.records if text in r.getMessage()]
