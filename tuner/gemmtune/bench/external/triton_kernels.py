"""The layer of the `triton_kernels` library, as vLLM ships and drives it."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gemmtune.bench.external import ROUTING_MODULE, import_peer
from gemmtune.runtime.scaled import Scaled


@triton.jit
def swiglu(product: tl.tensor) -> tl.tensor:
    """The activation of interleaved halves. The library's own is gpt-oss's."""
    gate, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


def triton_kernels_layers(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor
) -> dict[str, Callable[[], Tensor]]:
    """The layer under the library's heuristic, on weights that are interleaved beforehand."""
    routing, ogs = import_peer(ROUTING_MODULE), import_peer("triton_kernels.matmul_ogs")
    activation = ogs.FusedActivation(ogs.FnSpecs("plain_swiglu", swiglu, ()), (), 2)
    first = w_gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).mT

    def layer() -> Tensor:
        route, gather, scatter = routing.make_routing_data(ids, weights, len(w_down))
        rows = ogs.matmul_ogs(
            x, first, None, route, gather_indx=gather, fused_activation=activation
        )
        out: Tensor = ogs.matmul_ogs(
            rows, w_down.mT, None, route, scatter_indx=scatter, gammas=route.gate_scal
        )
        return out

    return {"heuristic": layer}


def mxfp4_layers(
    x: Tensor,
    w_gate_up: Scaled,
    w_down: Scaled,
    gate_up_bias: Tensor,
    down_bias: Tensor,
    ids: Tensor,
    weights: Tensor,
    alpha: float,
    limit: float,
) -> dict[str, Callable[[], Tensor]]:
    """gpt-oss's layer, on weights that are swizzled beforehand and biases in float32."""
    routing, ogs = import_peer(ROUTING_MODULE), import_peer("triton_kernels.matmul_ogs")
    flags = import_peer("triton_kernels.matmul_ogs_details.opt_flags")
    specs = ogs.FnSpecs(
        "swiglu", import_peer("triton_kernels.swiglu").swiglu_fn, ("alpha", "limit")
    )
    activation = ogs.FusedActivation(specs, (alpha, limit), 2)
    (w1, precision1), (w2, precision2) = _swizzled(w_gate_up), _swizzled(w_down)
    bias1, bias2 = gate_up_bias.float(), down_bias.float()

    def layer() -> Tensor:
        flags.update_opt_flags_constraints({"split_k": 1})  # as vLLM sets it on Hopper
        try:
            route, gather, scatter = routing.make_routing_data(ids, weights, len(bias1))
            first = {"gather_indx": gather, "fused_activation": activation}
            rows = ogs.matmul_ogs(x, w1, bias1, route, precision_config=precision1, **first)
            second = {"scatter_indx": scatter, "gammas": route.gate_scal}
            out: Tensor = ogs.matmul_ogs(
                rows, w2, bias2, route, precision_config=precision2, **second
            )
        finally:
            flags.reset_opt_flags_constraints()
        return out

    return {"heuristic": layer}


def _swizzled(weights: Scaled) -> tuple[Any, Any]:
    """The values in the library's layout for this GPU, and the config that holds their scales."""
    ogs, tensors = import_peer("triton_kernels.matmul_ogs"), import_peer("triton_kernels.tensor")
    layouts = import_peer("triton_kernels.tensor_details.layout")
    values, scale = weights.values.view(torch.uint8), weights.scale.view(torch.uint8)
    scale = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4))  # as vLLM pads it
    layout, options = layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    packed = tensors.wrap_torch_tensor(values.mT, dtype=tensors.FP4)
    packed = tensors.convert_layout(packed, layout, **options)
    layout, options = layouts.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = tensors.convert_layout(tensors.wrap_torch_tensor(scale.mT), layout, **options)
    return packed, ogs.PrecisionConfig(weight_scale=scales)
