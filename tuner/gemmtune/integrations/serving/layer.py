"""`run_experts`, which is `moe` on a serving engine's own tensors."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import blocks_in
from gemmtune.core.errors import UnsupportedError
from gemmtune.integrations.serving.activation import Activation, for_moe
from gemmtune.runtime.moe.local_ids import local_ids
from gemmtune.runtime.moe.ops import Weights, moe
from gemmtune.runtime.scaled import Scaled, unchecked

LEAST_DEPTH = 32  # of a block along K, for the kernels to multiply in FP8


class Experts(NamedTuple):
    """One rank's part of a layer, as the engine holds it. Making one copies nothing.

    A fused shared expert is one more expert, which one more column of the ids names.
    """

    w_gate_up: Tensor  # [E, 2I, H], or [E, I, H] with no gate; 16-bit, e4m3 or MXFP4's bytes
    w_down: Tensor  # [E, H, I]
    activation: Activation = Activation()
    # For FP8, [E, N / rows, K / depth] with a `block`. Otherwise [E, N, 1], [E, N] or [E].
    # For MXFP4, bytes [E, N, K / 32].
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    block: Sequence[int] | None = None  # the rows and the depth that share a scale
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    expert_map: Tensor | None = None  # each id's place on this rank, or -1
    routed_scale: float = 1.0  # multiplies the result
    # What the routing weights multiply. With "nothing", the engine has applied them already.
    weights_on: Literal["output", "input", "nothing"] = "output"
    up_first: bool = False  # the halves of `w_gate_up`, and of its scale, are swapped
    ep_size: int = 1  # the ranks that the experts are spread over

    @property
    def is_mxfp4(self) -> bool:
        return self.w_down.dtype == torch.uint8


def run_experts(
    experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None = None
) -> Tensor:
    """Compute this rank's part of the layer, on the current stream and with no shared workspace.

    Args:
        experts: The layer.
        x: The tokens, [T, H].
        ids: [T, k]. One that names no expert of this rank, such as -1, contributes nothing.
        weights: [T, k].
        out: Where to write the result. It may be `x`.

    Returns:
        [T, H], which is `out` if that is given.

    Raises:
        InputError: If the layer does not take these tensors. Nothing has been written by then.
    """
    activation, interleaved = for_moe(experts.activation)
    if experts.weights_on == "input":
        if ids.shape[-1] != 1 or experts.gate_up_bias is not None:
            raise UnsupportedError("weights on the input need one expert a token, and no bias")
        x = torch.mul(x, weights, out=torch.empty_like(x))
    if experts.weights_on != "output":
        weights = torch.full_like(weights, experts.routed_scale)
    elif experts.routed_scale != 1:
        weights = weights.float() * experts.routed_scale
    return moe(
        x,
        _gate_up(experts),
        _weights(experts.w_down, experts.down_scale, experts.block),
        ids if experts.expert_map is None else local_ids(ids, experts.expert_map),
        weights,
        activation=activation,
        interleaved=interleaved,
        gate_up_bias=_bias(experts.gate_up_bias, x),
        down_bias=_bias(experts.down_bias, x),
        out=out,
        ep_size=experts.ep_size,
    )


def as_mxfp4(values: Tensor, scale: Tensor) -> Scaled:
    """A view of MXFP4 weights, which the engines hold as bytes."""
    return unchecked(values.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu))


def _bias(bias: Tensor | None, x: Tensor) -> Tensor | None:
    """SGLang widens a checkpoint's 16-bit biases to float32."""
    return None if bias is None else bias.to(x.dtype)


def _gate_up(experts: Experts) -> Weights | tuple[Weights, Weights]:
    values, scale, block = experts.w_gate_up, experts.gate_up_scale, experts.block
    if not experts.up_first:
        return _weights(values, scale, block)
    if experts.gate_up_bias is not None or (scale is not None and not block):
        raise UnsupportedError("gate and up are swapped, and have a bias or a scale for each row")
    (up, gate), scales = values.chunk(2, 1), (None, None) if scale is None else scale.chunk(2, 1)
    return _weights(gate, scales[-1], block), _weights(up, scales[0], block)


def _weights(values: Tensor, scale: Tensor | None, block: Sequence[int] | None) -> Tensor | Scaled:
    if scale is None:
        return values
    if values.dtype == torch.uint8:
        return as_mxfp4(values, scale)
    shape = _scale_shape(values.shape, scale.shape, tuple(block or ()))
    return unchecked(values, scale if scale.dim() == 3 else scale.view(shape))


@functools.cache
def _scale_shape(
    values: Sequence[int], scale: Sequence[int], block: tuple[int, ...]
) -> tuple[int, ...]:
    """The scale's shape with three axes, from which `Scaled` reads the engine's own block."""
    if len(values) != 3:
        raise UnsupportedError(f"the weights are {list(values)}, and not [E, N, K]")
    experts, n, k = values
    if block:
        rows, depth = block
        if rows < 1 or rows & (rows - 1) or depth & (depth - 1) or depth < LEAST_DEPTH:
            raise UnsupportedError(f"the scales are for blocks of {rows} x {depth}")
        shape, known = tuple(scale), [(experts, blocks_in(n, rows), blocks_in(k, depth))]
    else:
        shape, known = (*scale, 1, 1, 1)[: max(3, len(scale))], [(experts, n, 1), (experts, 1, 1)]
    if shape not in known:
        raise UnsupportedError(f"scales of {list(scale)} do not fit weights of {list(values)}")
    return shape
