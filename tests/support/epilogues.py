"""Epilogues that are not pointwise, as users write them, and sites that carry them."""

import dataclasses

import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.kernels.epilogue.functions import traced
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.runtime.sites import captured_layout, graph_of
from support.products import DEVICE

E4M3 = torch.float8_e4m3fn


class Captured:
    """Tensors by name, made on first use, for a product of this shape."""

    def __init__(self, shape, offs=None, dtype=torch.float32, grad=False):
        *batch, m, n = shape
        self.offs, self.used = offs, {}
        shapes = {
            "bias": (n,),
            "half_bias": (n // 2,),
            "gain": (m, 1),
            "c": shape,
            "one": (),
            "head": (16,),
            "blocks": (m, n // 16, 1),
            "saved": (*batch, m, 2 * n),
            "experts": (0 if offs is None else len(offs), n),
        }
        generator = torch.Generator().manual_seed(0)
        for name, size in shapes.items():
            values = torch.randn(size, generator=generator) + 2 * (name == "one")
            self.used[name] = values.to(DEVICE, dtype).requires_grad_(grad)
        vars(self).update(self.used)


def groups(x, size):
    return x.unflatten(-1, (-1, size))


def swiglu(x, t):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_and_halves(x, t):
    return swiglu(x, t), *x.chunk(2, dim=-1)


def swiglu_with_input(x, t):
    h = x + t.bias
    half = h.shape[-1] // 2
    return F.silu(h[..., :half]) * h[..., half:] + t.half_bias, h


def clamped_swiglu(x, t):
    h = x + t.bias
    gate, up = h[..., ::2].clamp(max=1.5), h[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate), h


def swiglu_gradient(x, t):
    gate, up = t.saved.chunk(2, -1)
    sigmoid, scaled = traced(gate, x).sigmoid(), x * t.gain
    silu = gate * sigmoid
    joined = torch.cat([scaled * up * (sigmoid + silu * (1 - sigmoid)), scaled * silu], -1)
    return joined.to(x.dtype), (x * silu * up).sum(-1, dtype=torch.float32)


def interleaved_gradient(x, t):
    gate, up = groups(traced(t.saved, x), 2).unbind(-1)
    return torch.stack([x * up, x * gate], -1).flatten(-2), (x * gate * up).sum(-1, keepdim=True)


def layer_norm(x, t):
    g = groups(x.float() + t.bias, 64)
    centred = g - g.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True)
    return (centred * torch.rsqrt(variance + 1e-5)).flatten(-2).to(x.dtype), variance


def head_norm(x, t):
    g = groups(x, 16)
    return (g * torch.rsqrt(g.square().mean(-1, keepdim=True) + 0.1) * t.head).flatten(-2)


def row_norm(x, t):
    x = x + t.bias
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * t.bias


def row_groups(x, t):
    g = (x + t.bias).unflatten(x.dim() - 2, (-1, 8))
    return g.sum(-2), (g - g.amax(-2, keepdim=True)).flatten(-3, -2)


def mxfp8(x, t=None, rounding="floor"):
    g = groups(x.float(), 32)
    scale = gemmtune.mx_scale(g.abs().amax(-1, keepdim=True), rounding=rounding)
    return (g / scale.float()).clamp(-448, 448).to(E4M3).flatten(-2), scale.squeeze(-1)


def mxfp4(x, t=None, rounding="up"):
    g = groups(x.float(), 32)
    scale = gemmtune.mx_scale(g.abs().amax(-1), "e2m1", rounding=rounding)
    values = gemmtune.pack_fp4((g / scale.float()[..., None]).flatten(-2))
    return values, gemmtune.to_blocked(scale)


def nvfp4(x, t=None, global_scale=0.5):
    g = groups(x.float(), 16)
    scale = gemmtune.nvfp4_scale(g.abs().amax(-1), global_scale=global_scale)
    values = g * (1 / global_scale / scale.float()).unsqueeze(-1)
    return gemmtune.pack_fp4(values.flatten(-2)), scale


def blockwise_fp8(x, t):
    *batch, m, n = x.shape
    g = x.float().view(*batch, m // 64, 64, n // 64, 64)
    scale = g.abs().amax((-3, -1), keepdim=True).clamp(min=1e-12) / 448
    return (g / scale).clamp(-448, 448).to(E4M3).view(x.shape), scale.squeeze((-3, -1))


def rowwise_fp8(x, t):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


def delayed_fp8(x, t):
    return (x * t.one).clamp(-448, 448).to(torch.float8_e5m2), x.float().abs().amax((-2, -1))


DIFFERENTIABLE = {
    "swiglu": swiglu,
    "swiglu with its input": swiglu_with_input,
    "clamped swiglu": clamped_swiglu,
    "glu": lambda x, t: F.glu(x * t.gain + t.c),
    "geglu of a view": lambda x, t: F.gelu(groups(x, 2)[..., 0]) * groups(x, 2)[..., 1],
    "swiglu gradient": swiglu_gradient,
    "interleaved gradient": interleaved_gradient,
    "rotate half": lambda x, t: x + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * t.c,
    "norm then gate": lambda x, t: swiglu(head_norm(x, t), t),
    "norm then pairs": lambda x, t: clamped_swiglu(row_norm(x, t), t),
    "sums": lambda x, t: (x.relu(), groups(x.relu(), 32).sum(-1, dtype=torch.float32)),
    "extremes": lambda x, t: (
        groups(x - t.c - 9, 4).max(-1).values,
        groups(x + t.bias + 9, 32).amin(-1),
    ),
    "product": lambda x, t: groups(1 + x * 0.25 + t.c * 0.1, 4).prod(-1),
    "layer norm": layer_norm,
    "head norm": head_norm,
    "row norm": row_norm,
    "row groups": row_groups,
    "row statistics": lambda x, t: ((x + t.bias).float().var(-1), (x - 9).amax(-1, keepdim=True)),
    "column statistics": lambda x, t: ((x + t.bias).mean(-2), (x + 9).amin(-2), x * t.one),
    "block scales": lambda x, t: (groups(x, 16) * t.blocks).flatten(-2),
}
QUANTISING = {
    "mxfp8": mxfp8,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "gated mxfp8": lambda x, t: mxfp8(swiglu(x, t), t, "up"),
    "blockwise fp8": blockwise_fp8,
    "rowwise fp8": rowwise_fp8,
    "delayed fp8": delayed_fp8,
}
EPILOGUES = DIFFERENTIABLE | QUANTISING


def expert_bias(x, t):
    return clamped_swiglu(x + gemmtune.per_group(t.experts, t.offs, x), t)


def with_epilogue(site, function):
    """The site with the graph of `function(acc, captured)`, as the ops would see it."""
    m, n, _ = site.sizes(256)
    shape = (site.groups, m, n) if site.form in ("batched", "ragged_k") else (m, n)
    offs = torch.zeros(site.groups, dtype=torch.int32, device=DEVICE)
    tensors = Captured(shape, offs, torch.bfloat16)
    found = trace(lambda x: function(x, tensors), shape, torch.bfloat16, offs.device, offs=offs)
    text, captures, refusal = found.text, found.captures, found.refusal
    assert not refusal, refusal
    graph = graph_of(text)
    extents = zip(graph.captures, captured_layout(text, captures, m, n)[0], strict=True)
    narrowed = tuple(dataclasses.replace(capture, extent=extent) for capture, extent in extents)
    return dataclasses.replace(site, epilogue=dataclasses.replace(graph, captures=narrowed))
