"""The layer of the `triton_kernels` library, as vLLM ships and drives it, with a plain SwiGLU."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from gemmtune.bench.external import ROUTING_MODULE, import_peer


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
