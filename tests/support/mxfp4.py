"""MXFP4 weights as gpt-oss's checkpoint holds them, and a decoder that shares no code with ours."""

import torch

import gemmtune
from support.experts import arguments
from support.products import DEVICE

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GPT_OSS = {"activation": "clamped_swiglu", "interleaved": True, "biased": True}


def from_checkpoint(blocks, scales):
    """A view of uint8 [..., N, K/32, 16] blocks and their uint8 [..., N, K/32] scales."""
    return gemmtune.Scaled(blocks.flatten(-2).view(FP4), scales.view(E8M0))


def weights(*shape, gain=1.0):
    """Random [..., N, K] weights, whose product with normal rows is about `gain`."""
    *stack, k = shape
    blocks = torch.randint(256, (*stack, k // 32, 16), dtype=torch.uint8)
    middle = 127 + round(torch.tensor(gain / 3.5 / max(k, 1) ** 0.5).log2().item())
    scales = torch.randint(middle - 1, middle + 2, (*stack, k // 32), dtype=torch.uint8)
    return from_checkpoint(blocks.to(DEVICE), scales.to(DEVICE))


def decoded(w):
    """The float64 values of [..., N, K] weights."""
    items, powers = w.values.view(torch.uint8).long(), w.scale.view(torch.uint8).double()
    table = torch.tensor([*MAGNITUDES, *(-v for v in MAGNITUDES)], device=items.device).double()
    values = torch.stack([table[items % 16], table[items // 16]], -1).flatten(-2)
    scales = (2 ** (powers - 127)).where(powers < 255, torch.nan)
    return values * scales.repeat_interleave(32, -1)


def layer_calls(routing="skewed", hidden=96, inner=32, **options):
    """The keywords of a layer's call on dequantised weights, and those weights in MXFP4."""
    call = arguments(routing, hidden=hidden, inner=inner, **options)
    gain = 4 if call.get("activation") == "clamped_swiglu" else 1
    packed = {
        "w_gate_up": weights(*call["w_gate_up"].shape, gain=gain),
        "w_down": weights(*call["w_down"].shape),
    }
    return call | {name: decoded(w).to(call["x"].dtype) for name, w in packed.items()}, packed
