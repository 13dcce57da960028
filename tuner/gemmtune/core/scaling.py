"""How a quantised operand's scales cover it."""

from dataclasses import dataclass
from typing import Literal, get_args

from gemmtune.core.dtypes import E4M3, E8M0, FP4
from gemmtune.core.epilogue import WHOLE, blocks_in
from gemmtune.core.errors import InputError
from gemmtune.core.stored import Stored

ScaleDtype = Literal["float32", "float8_e8m0fnu"]
ValueDtype = Literal["float8_e4m3fn", "float4_e2m1fn_x2"]

MX_BLOCK = 32  # the FP4 values that share a scale

# A block's largest magnitude counts as at least this, so that its scale can be divided by.
LEAST_AMAX = 2.0**-100


def block_along(size: int, scales: int) -> int | None:
    """The block that gives an axis of this size so many scales, or `None` if there is none.

    One scale covers the `WHOLE` axis. Any other count belongs to one power of two.
    """
    if scales == 1:
        return WHOLE
    if not 1 < scales < size:
        return 1 if scales == size else None
    block = 1 << ((size - 1) // scales).bit_length()
    return block if blocks_in(size, block) == scales else None


@dataclass(frozen=True)
class Scaling(Stored):
    """The block of an operand that shares one scale, and the dtypes of the scales and the values.

    `outer` counts the rows of `a`, or the columns of `b`, and `depth` counts along K. Each is a
    power of two, and `WHOLE` covers any axis. Blocks start at index 0 of the tensor, not of a
    group, and the last one may be short.

    FP4 values are MXFP4's: two to an item, in whole blocks of 32 along the axis that is packed.
    """

    outer: int
    depth: int
    dtype: ScaleDtype = "float32"
    values: ValueDtype = E4M3  # type: ignore[assignment]

    def __post_init__(self) -> None:
        for size in (self.outer, self.depth):
            if not 1 <= size <= WHOLE or size & (size - 1):
                raise InputError(f"a scale's block is {size}: use a power of two, up to {WHOLE}")
        for name, choices in (("dtype", get_args(ScaleDtype)), ("values", get_args(ValueDtype))):
            if getattr(self, name) not in choices:
                found = getattr(self, name)
                raise InputError(f"a scaling's {name} is {found!r}: use {', '.join(choices)}")
        if self.packed and (self.dtype, {self.outer, self.depth}) != (E8M0, {1, MX_BLOCK}):
            raise InputError(f"FP4 values take an {E8M0} scale for each {MX_BLOCK} along one axis")

    @property
    def packed(self) -> bool:
        """Whether an item holds two values."""
        return self.values == FP4

    def describe(self) -> str:
        """The block for people, such as `1x128`, with `*` for a whole axis."""
        block = "x".join("*" if size == WHOLE else str(size) for size in (self.outer, self.depth))
        if self.packed:
            return f"{block}/mxfp4"
        return block if self.dtype == "float32" else f"{block}/e8m0"


MXFP4 = Scaling(1, MX_BLOCK, "float8_e8m0fnu", "float4_e2m1fn_x2")  # of weights packed along K
