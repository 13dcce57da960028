"""`Scaled`, a quantised tensor, and `quantise`, which makes one. Dynamo traces this file."""

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from gemmtune.core.epilogue import WHOLE, blocks_in
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.scaling import MX_BLOCK, block_along
from gemmtune.kernels.scaling import dequantised, quantised, spread
from gemmtune.torch_compat import is_static, register_tree_node, surely

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACKED = torch.float4_e2m1fn_x2

_ITEMS_A_SCALE = MX_BLOCK // 2
_BLOCKS = (WHOLE, *(1 << power for power in range(WHOLE.bit_length() - 1)))


@final
class Scaled:
    """A quantised tensor: its values times their scale, block by block.

    `mm`, `grouped_mm`, `moe` and `grouped_moe` read both tensors where they are, with no copy.

    Args:
        values: [..., M, N], in float8_e4m3fn. Or MXFP4's [..., M, N/2], in float4_e2m1fn_x2, with
            the even value in the low four bits.
        scale: In float32 or float8_e8m0fnu, with as many axes. Along each of the last two, a size
            of 1 covers the whole axis. Any other size gives blocks of a power of two, of which the
            last may be short. Each other size is that of `values`, or 1. MXFP4's is [..., M, N/32],
            in float8_e8m0fnu.

    Raises:
        InputError: If the scale's shape fits no block, or its dtype or device is wrong.
        UnsupportedError: If the values have another dtype, or are in another 4-bit format.

    Example:
        >>> values = torch.ones(2, 3).to(torch.float8_e4m3fn)
        >>> gemmtune.Scaled(values, torch.tensor([[0.5, 4.0]])).dequantise()
        tensor([[0.5000, 0.5000, 4.0000],
                [0.5000, 0.5000, 4.0000]])
        >>> codes = torch.full((1, 16), 0x71, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        >>> w = gemmtune.Scaled(codes, torch.tensor([[2.0]]).to(torch.float8_e8m0fnu))
        >>> w.shape, w.dequantise()[0, :2]
        (torch.Size([1, 32]), tensor([ 1., 12.]))
    """

    def __init__(self, values: Tensor, scale: Tensor) -> None:
        check_scaled("", values, scale)
        self.values, self.scale = values, scale

    @property
    def mT(self) -> "Scaled":
        """A view with the last two axes swapped."""
        return unchecked(self.values.mT, self.scale.mT)

    def dequantise(self) -> Tensor:
        """The values times their scales, in float32."""
        return dequantised(self.values, self.scale, (block_of(self, -2), block_of(self, -1)))

    @property
    def shape(self) -> torch.Size:
        """The shape of `dequantise()`. It counts values, where an FP4 tensor's counts pairs."""
        shape = self.values.shape
        if self.values.dtype != PACKED:
            return shape
        sizes = list(shape)
        sizes[packed_axis(self.values, self.scale)] *= 2
        return torch.Size(sizes)

    @property
    def dtype(self) -> torch.dtype:
        """The values' dtype."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """The device of both tensors."""
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        """Whether either tensor requires a gradient, which no op gives it."""
        return self.values.requires_grad or self.scale.requires_grad

    def dim(self) -> int:
        """The number of axes."""
        return self.values.dim()

    def __repr__(self) -> str:
        if getattr(self.values, "dtype", None) == PACKED:  # which torch cannot print
            return f"Scaled(values=<MXFP4 {list(self.shape)}>, scale={self.scale!r})"
        return f"Scaled(values={self.values!r}, scale={self.scale!r})"


def quantise(x: Tensor, block: Sequence[int | None] = (1, 128)) -> Scaled:
    """Quantise a tensor to float8_e4m3fn, scaling each block's largest magnitude to 448.

    Args:
        x: [..., M, N], in bfloat16, float16 or float32.
        block: The rows and the columns that share a scale. Each is a power of two, or else `None`
            or the axis's size for all of it. The last block may be short.

    Returns:
        A `Scaled` with float32 scales, which is transposed in memory if `x` is. A block of zeros
        stays zero, and one that holds NaN or infinity dequantises to NaN.

    Raises:
        InputError: If `x` is no matrix of those dtypes, or `block` is no such pair.

    Example:
        >>> w = gemmtune.quantise(torch.randn(8, 256, 200), block=(128, 128))
        >>> w.values.dtype, w.scale.shape
        (torch.float8_e4m3fn, torch.Size([8, 2, 2]))
    """
    if not isinstance(x, Tensor):
        raise InputError(f"x is a {type(x).__name__}: pass a tensor")
    if x.dim() < 2 or x.dtype not in FLOATS:
        raise InputError(
            f"x is {x.dim()}-D {x.dtype}: pass two or more axes of bfloat16, float16 or float32"
        )
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise InputError(f"block is {block!r}: pass its rows and columns, such as (1, 128)")
    rows, columns = _block_size(block[0], x.shape[-2]), _block_size(block[1], x.shape[-1])
    if surely(x.stride(-2) == 1) and not surely(x.stride(-1) == 1):
        return unchecked(*quantised(x.mT, (columns, rows))).mT
    return unchecked(*quantised(x, (rows, columns)))


def _block_size(asked: Any, size: int) -> int:
    """One side of `quantise`'s block, along an axis of this size."""
    if surely(size == 0):
        return 1
    if asked is None:
        return WHOLE
    if isinstance(asked, int | torch.SymInt) and not isinstance(asked, bool):
        if surely(asked >= size):
            return WHOLE
        for block in _BLOCKS[1:]:
            if asked == block:
                return block
    raise InputError(
        f"block has {asked!r} along an axis of {size}: use a power of two, or None for all of it"
    )


def check_scaled(owner: str, values: object, scale: object) -> None:
    """Check that a scale fits its values, with no guard on a size. `owner` prefixes their names."""
    if not isinstance(values, Tensor) or not isinstance(scale, Tensor):
        kinds = f"{type(values).__name__} and {type(scale).__name__}"
        raise InputError(f"{owner}values and {owner}scale are {kinds}: pass two tensors")
    if values.dtype == PACKED:
        _check_mxfp4(owner, values, scale)
    elif values.dtype != torch.float8_e4m3fn:
        raise UnsupportedError(
            f"{owner}values is {values.dtype}, but only float8_e4m3fn and float4_e2m1fn_x2 take a "
            f"scale: {_fix_for_values(values.dtype, scale.dtype)}"
        )
    elif scale.dtype != torch.float32 and scale.dtype != torch.float8_e8m0fnu:
        fix = "pass scale.float()" if scale.is_floating_point() else "view its bytes as one of them"
        raise InputError(
            f"{owner}scale is {scale.dtype}, but must be float32 or float8_e8m0fnu: {fix}"
        )
    if scale.device != values.device:
        raise InputError(
            f"{owner}scale is on {scale.device} and its values are on {values.device}: "
            "move it there"
        )
    if not _fits(values.shape, scale.shape):
        raise InputError(
            f"{owner}scale is {list(scale.shape)}, which fits no block of {list(values.shape)} "
            "values: give it as many axes, at least two, with 1 or ceil(size / 2**n) along each of "
            "the last two"
        )


def _fix_for_values(dtype: torch.dtype, of_scale: torch.dtype) -> str:
    if dtype == torch.uint8 and of_scale == torch.float8_e4m3fn:
        return "bytes with float8_e4m3fn scales are NVFP4, which is not supported, so dequantise"
    if of_scale in (PACKED, torch.float8_e4m3fn) and dtype.is_floating_point:
        return f"scale is {of_scale}, so pass the two in the other order"
    if dtype in (torch.uint8, torch.int8):
        return (
            "bytes do not say their format, so if they are MXFP4's, and not INT4's or NVFP4's, "
            "pass values.view(torch.float4_e2m1fn_x2)"
        )
    if dtype == torch.int32:
        return "INT4 in packs of int32, as GPTQ and AWQ store it, is not supported, so dequantise"
    return "make it with gemmtune.quantise"


def _check_mxfp4(owner: str, values: Tensor, scale: Tensor) -> None:
    """Check that FP4 values have MXFP4's scales, and name any other format that they are in."""
    if scale.dtype == torch.float8_e4m3fn:
        raise UnsupportedError(
            f"{owner}scale is float8_e4m3fn, as NVFP4's is, but the only 4-bit format is MXFP4, "
            "whose scales are float8_e8m0fnu: dequantise the weights"
        )
    if scale.dtype != torch.float8_e8m0fnu:
        fix = "if they are all powers of two, pass scale.to(torch.float8_e8m0fnu)"
        if scale.dtype == torch.uint8:
            fix = "if the bytes are its exponents, pass scale.view(torch.float8_e8m0fnu)"
        raise InputError(f"{owner}scale is {scale.dtype}, but MXFP4's is float8_e8m0fnu: {fix}")
    if _has_runs(values.shape, scale.shape, _ITEMS_A_SCALE):
        return
    if _has_runs(values.shape, scale.shape, _ITEMS_A_SCALE // 2):
        raise UnsupportedError(
            f"{owner}scale is {list(scale.shape)}, so each covers 16 values, as NVFP4's do, but "
            "the only 4-bit format is MXFP4, whose scales cover 32: dequantise the weights"
        )
    fix = "pass values [..., N, K/2] and a scale [..., N, K/32], where K is a multiple of 32"
    if values.dim() == scale.dim() + 1 and values.shape[-1] == _ITEMS_A_SCALE:
        fix = "join each row's blocks, with values.flatten(-2)"
    raise InputError(
        f"{owner}scale is {list(scale.shape)}, which is not one for each 32 of "
        f"{list(values.shape)} pairs of FP4 values: {fix}"
    )


def _has_runs(shape: Sequence[int], counts: Sequence[int], items: int) -> bool:
    """Whether each scale may cover this many items, along just one of the last two axes."""
    if len(shape) < 2 or len(counts) != len(shape):
        return False
    for along, across in ((-1, -2), (-2, -1)):
        wrong_along = surely(shape[along] != items * counts[along])
        if not (wrong_along or surely(shape[across] != counts[across])):
            return True
    return False


def packed_axis(values: Tensor, scale: Tensor) -> int:
    """The axis, -1 or -2, along which FP4 values lie two to an item, and 32 to a scale."""
    for holds in (surely, bool):
        for along, across in ((-1, -2), (-2, -1)):
            is_one_each = holds(values.shape[across] == scale.shape[across])
            if is_one_each and values.shape[along] == _ITEMS_A_SCALE * scale.shape[along]:
                return along
    raise InputError(f"scale is {list(scale.shape)}, which fits no block of {list(values.shape)}")


def _fits(shape: Sequence[int], counts: Sequence[int]) -> bool:
    """Whether a scale with these `counts` may fit. A launch checks what is symbolic here."""
    if len(shape) < 2 or len(counts) != len(shape):
        return False
    for axis in range(-len(shape), 0):
        size, count = shape[axis], counts[axis]
        if axis < -2:
            if surely(count != size) and surely(count != 1):
                return False
        elif is_static(size) and is_static(count) and not block_along(int(size), int(count)):
            return False
    return True


def block_of(x: Scaled, axis: int) -> int:
    """The block along one of the last two axes. Symbolic sizes are guarded only if they must be."""
    if x.dtype == PACKED:
        return MX_BLOCK if axis == packed_axis(x.values, x.scale) else 1
    size, count = x.values.shape[axis], x.scale.shape[axis]
    for holds in (surely, bool):
        for block in _BLOCKS:
            if holds(blocks_in(size, block) == count):
                return block
    raise InputError(f"scale is {list(x.scale.shape)}, which fits no block of {list(x.shape)}")


def unblocked_scale(x: Scaled, axis: int) -> Tensor:
    """The scale, repeated if need be so that it broadcasts along one of the last two axes."""
    block = block_of(x, axis)
    return x.scale if block in (1, WHOLE) else spread(x.scale, axis, x.shape[axis], block)


def unchecked(values: Any, scale: Any) -> Scaled:
    """A `Scaled` of anything. A launch checks it once for each layout."""
    scaled = object.__new__(Scaled)
    scaled.values, scaled.scale = values, scale
    return scaled


def joined(values: Tensor, scale: Tensor | None) -> Tensor | Scaled:
    """The inverse of `parts`."""
    return values if scale is None else unchecked(values, scale)


def parts(x: Tensor | Scaled) -> tuple[Tensor, Tensor | None]:
    """An operand's values, and its scale if it has one."""
    return (x.values, x.scale) if isinstance(x, Scaled) else (x, None)


register_tree_node(Scaled, "gemmtune.Scaled", ("values", "scale"), unchecked)
torch.serialization.add_safe_globals([Scaled])  # a saved program holds its example inputs
