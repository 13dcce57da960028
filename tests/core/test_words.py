"""Sites and epilogues in words."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from gemmtune.core import words
from gemmtune.core.epilogue import WHOLE, Epilogue, Node, Output
from gemmtune.core.problem import Site
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.kernels.moe import graphs
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.runtime.sites import site_of

A, B = torch.ones(8, 64), torch.ones(64, 128)
BIAS, FULL, COLUMN = torch.ones(128), torch.ones(8, 128), torch.ones(8, 1)
GROUPED = Site("ragged_m", "bfloat16", None, 256, 128, groups=4)


def swiglu(product):
    gate, up = product.chunk(2, -1)
    return F.silu(gate) * up


def in_fp8(value):
    scale = value.abs().amax(-1, keepdim=True) / 448
    return (value / scale).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h: F.gelu(h + BIAS), "bias, GELU"),
        (lambda h: F.gelu(h + BIAS, approximate="tanh"), "bias, tanh GELU"),
        (lambda h: (F.gelu(h + BIAS), h + BIAS), "bias, GELU, pre-activation kept"),
        (lambda h: h * torch.sigmoid(h), "SiLU"),
        (lambda h: FULL * torch.sigmoid(h), "sigmoid, multiply"),
        (lambda h: F.relu(h) ** 2, "squared ReLU"),
        (lambda h: F.relu(F.relu(h) + FULL), "ReLU, residual, ReLU"),
        (lambda h: h * COLUMN + FULL, "scale, residual"),
        (lambda h: h.clamp(-1, 1), "clamp"),
        (lambda h: (h, h.square().sum(-1)), "square, row sum"),
        (lambda h: F.silu(h) * FULL, "SwiGLU"),
        (swiglu, "gate and up, SwiGLU"),
        (lambda h: in_fp8(swiglu(h)), "gate and up, SwiGLU, quantised to FP8"),
        (lambda h: h.half(), ""),
    ],
)
def test_an_epilogue_is_named_by_what_it_computes(function, expected):
    traced = trace(function, (8, 128), torch.float32, A.device, False)
    site, _ = site_of("dense", 1, A, B, traced.text, traced.captures)
    assert words.work_of(site) == expected


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        ("swiglu", "SwiGLU"),
        ("geglu", "GeGLU"),
        ("geglu_tanh", "tanh GeGLU"),
        ("clamped_swiglu", "clamped SwiGLU"),
    ],
)
def test_the_expert_layer_s_epilogues(activation, name):
    graph = named_activation(activation, False, "bfloat16")

    def work(epilogue):
        return words.work_of(dataclasses.replace(GROUPED, epilogue=epilogue))

    assert work(graphs.up_graph(graph, "bfloat16", False, False)) == f"gate and up, {name}"
    assert work(graphs.up_graph(graph, "bfloat16", True, True)) == (
        f"gate and up, bias, {name}, pre-activation kept"
    )
    assert work(graphs.up_graph(graph, "bfloat16", False, False, 128)) == (
        f"gate and up, {name}, quantised to FP8"
    )
    assert work(graphs.gradient_graph(graph, "bfloat16", True)) == f"{name}'s gradient"


def test_shapes_scales_and_pairs():
    assert words.name_of(GROUPED, 96) == "96x256x128 in 4 groups, bfloat16"
    wgrad = Site("ragged_k", "float16", 32, 64, None, 4, "m", "n", aligned=False)
    assert words.name_of(wgrad) == "32x64x* in 4 groups, float16, unaligned: weight gradient"
    scales = {"a_scaling": Scaling(1, 128), "b_scaling": Scaling(1, WHOLE)}
    scaled = dataclasses.replace(GROUPED, dtype="float8_e4m3fn", **scales)
    assert words.work_of(scaled) == "a scaled in blocks of 1x128, b scaled by column"
    mxfp4 = Scaling(1, 32, "float8_e8m0fnu", "float4_e2m1fn_x2")
    packed = dataclasses.replace(GROUPED, b_scaling=mxfp4)
    assert words.name_of(packed, 96) == "96x256x128 in 4 groups, bfloat16 by MXFP4"
    swiglu = named_activation("swiglu", False, "bfloat16")
    paired = dataclasses.replace(GROUPED, epilogue=swiglu, b_pair="n")
    assert words.work_of(paired) == "gate and up, two weight tensors, SwiGLU"


@pytest.mark.parametrize(("length", "expected"), [(90, "exp"), (250, "an epilogue of 251 ops")])
def test_a_long_graph_that_overflows_is_named(length, expected):
    nodes = Node("acc"), *(Node("exp", (place,)) for place in range(length))
    graph = Epilogue(nodes, (Output(length, "bfloat16"),))
    assert words.work_of(dataclasses.replace(GROUPED, epilogue=graph)) == expected
