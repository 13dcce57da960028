"""The checks of a call's arguments. They take symbolic sizes too, and add no guard on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import Form
from gemmtune.core.target import FAMILIES
from gemmtune.kernels.epilogue.tape import Proxy
from gemmtune.runtime.factors import Factor, Single, tensors_of
from gemmtune.runtime.scaled import FLOATS, PACKED, Scaled, check_scaled, packed_axis
from gemmtune.torch_compat import surely

INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_PLAIN_FORMS: dict[tuple[int, int], Form] = {(2, 2): "dense", (3, 3): "batched"}
RAGGED_FORMS: dict[tuple[int, int], Form] = {
    (2, 3): "ragged_m",
    (3, 2): "ragged_n",
    (2, 2): "ragged_k",
}


def is_strided(tensor: Tensor) -> bool:
    """Whether a tensor is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def checked_form(a: Single, b: Factor, offs: Tensor | None) -> tuple[Form, int]:
    """Check the operands, and return the call's form and its number of groups."""
    if PACKED in (a.dtype, b.dtype) or not b.dtype.is_floating_point:
        check_dtypes(a, b)  # their shapes mean nothing until then
        if offs is not None and len(b.shape) == 2:
            raise UnsupportedError(
                "b is MXFP4 and 2-D, so offs would split it: pass a matrix for each group, "
                "[G, K, N], or b.dequantise()"
            )
    a_shape, b_shape = a.shape, b.shape
    form = (_PLAIN_FORMS if offs is None else RAGGED_FORMS).get((len(a_shape), len(b_shape)))
    if form is None:
        fix = "pass two 2-D or two 3-D tensors"
        if offs is not None:
            fix = "with offs, one of them must be 2-D, and the other 2-D or 3-D"
        raise InputError(f"{_shapes(a, b)}: {fix}")
    if surely(a_shape[-1] != b_shape[-2]):
        raise InputError(
            f"{_shapes(a, b)}, so K is {a_shape[-1]} in one and {b_shape[-2]} in the other: "
            "pass weights stored [N, K] as w.mT"
        )
    check_dtypes(a, b)
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b is on {b.device}: move them to one device")
    if offs is None:
        if form == "batched" and surely(a_shape[0] != b_shape[0]):
            raise InputError(f"{_shapes(a, b)}: give them the same batch size")
        return form, a_shape[0] if form == "batched" else 1
    check_offsets(offs, a.device)
    groups = offs.shape[0]
    stacked = a_shape if form == "ragged_n" else b_shape
    if form != "ragged_k" and surely(stacked[0] != groups):
        raise InputError(
            f"offs has {groups} entries for {stacked[0]} groups: "
            "pass each group's end, with no leading 0"
        )
    return form, groups


def check_dtypes(a: Single, b: Factor) -> None:
    """Check the operands' dtypes, and that any scale fits its values."""
    if a.dtype == PACKED:
        raise UnsupportedError(
            "a is FP4, which only weights may be: pass it as b, or dequantise it"
        )
    both = {"a": tensors_of(a)[:2], "b": tensors_of(b)[:2]}
    if any(scale is not None for _, scale in both.values()):
        for name, (values, scale) in both.items():
            if scale is not None:
                check_scaled(f"{name}.", values, scale)
            elif values.dtype not in FLOATS:
                fix = fix_for_dtypes((values.dtype,), "cast it to bfloat16, float16 or float32")
                raise UnsupportedError(f"{name} is {values.dtype}, with no scale: {fix}")
        if b.dtype == PACKED:
            _check_beside_mxfp4(a, *both["b"])
    elif a.dtype != b.dtype:
        fix = fix_for_dtypes((a.dtype, b.dtype), "cast one to the other's dtype")
        raise InputError(f"a is {a.dtype} and b is {b.dtype}: {fix}")
    elif a.dtype not in INPUT_DTYPES:
        fix = fix_for_dtypes((a.dtype,), "cast them to bfloat16, float16 or float32")
        raise UnsupportedError(f"a and b are {a.dtype}: {fix}")


def _check_beside_mxfp4(a: Single, values: Tensor, scale: Tensor | None) -> None:
    if isinstance(a, Scaled):
        raise UnsupportedError(
            "a is Scaled, but MXFP4 weights take rows that are not quantised: "
            "pass a.dequantise().bfloat16()"
        )
    assert scale is not None
    check_packed_strides("b", values, packed_axis(values, scale))


def check_packed_strides(name: str, values: Tensor, axis: int) -> None:
    """Check that FP4 values have stride 1 along the axis that is packed."""
    if surely(values.stride(axis) != 1) and surely(values.numel() > 0):
        raise UnsupportedError(
            f"{name} has strides {list(values.stride())}, but MXFP4 needs stride 1 along the axis "
            "that is packed: store it [..., N, K/2], and transpose only with .mT"
        )


def check_frozen(name: str, operand: object) -> None:
    """Refuse a gradient that is asked of a quantised operand."""
    if isinstance(operand, Scaled) and torch.is_grad_enabled() and operand.requires_grad:
        raise UnsupportedError(
            f"{name} is quantised and requires a gradient, which it cannot have: "
            "detach its values and scale, or call under torch.no_grad()"
        )


def fix_for_dtypes(dtypes: Sequence[torch.dtype], cast: str, may_be_scaled: bool = True) -> str:
    """The advice for operands of a wrong dtype: `cast`, unless that would give a wrong result."""
    if any(dtype.is_complex or dtype == torch.bool for dtype in dtypes):
        return "only real floating-point operands are taken, so use torch's own op"
    if may_be_scaled and PACKED in dtypes:
        return "pass MXFP4 weights as gemmtune.Scaled(values, scale)"
    if may_be_scaled and torch.float8_e4m3fn in dtypes:
        return "pass gemmtune.Scaled(values, scale); a cast alone would drop the scales"
    if any(dtype.itemsize == 1 or not dtype.is_floating_point for dtype in dtypes):
        fix = (
            "dequantise, by multiplying the quantised values by their scales; "
            "a cast alone would drop the scales"
        )
        if may_be_scaled and torch.uint8 in dtypes:
            return f"pass MXFP4 weights as gemmtune.Scaled(values, scale), or else {fix}"
        return fix
    return cast


def _shapes(a: Single, b: Factor) -> str:
    return f"a is {list(a.shape)} and b is {list(b.shape)}"


def check_offsets(offs: Tensor, device: torch.device) -> None:
    if offs.dim() != 1 or offs.dtype != torch.int32:
        raise InputError(
            f"offs is {offs.dim()}-D {offs.dtype}, but must be 1-D int32: "
            "make it with sizes.cumsum(0, dtype=torch.int32)"
        )
    if offs.device != device:
        raise InputError(f"offs is on {offs.device} and a is on {device}: move offs there")
    if surely(offs.stride(0) != 1) and surely(offs.shape[0] > 1):
        raise InputError(f"offs has stride {offs.stride(0)}: pass offs.contiguous()")


def check_offset_values(ends: Sequence[int], rows: int) -> None:
    """Check that the groups' ends never fall, and lie within the rows."""
    start = 0
    for group, end in enumerate(ends):
        if not start <= end <= rows:
            raise InputError(
                f"offs[{group}] is {end}, but must be from {start} to {rows}: "
                "pass the running sum of the group sizes"
            )
        start = end


def check_captures(captures: Sequence[Tensor], shape: Sequence[int], device: torch.device) -> None:
    """Check that each captured tensor is on the device and broadcasts to the product's `shape`."""
    for capture in captures:
        if capture.device != device:
            raise InputError(
                f"the epilogue captures a tensor on {capture.device}, but the product is on "
                f"{device}: move it there"
            )
        pairs = zip(reversed(capture.shape), reversed(shape), strict=False)
        if capture.dim() > len(shape) or any(
            surely(size != 1) and surely(size != wanted) for size, wanted in pairs
        ):
            raise InputError(
                f"the epilogue captures a tensor of shape {list(capture.shape)}, which does not "
                f"broadcast to the product's {list(shape)}: make it [N], [M, 1] or [M, N]"
            )


def is_broadcast_by(shape: Sequence[int], captures: Sequence[Tensor]) -> bool:
    """Whether a captured tensor is longer than 1 along an axis where the product is not."""
    for axis in range(-len(shape), 0):
        if surely(shape[axis] == 1):
            for capture in captures:
                if capture.dim() >= -axis and surely(capture.shape[axis] != 1):
                    return True
    return False


def check_graph_captures(
    graph: Epilogue,
    captures: Sequence[Tensor],
    shape: Sequence[int],
    groups: int,
    device: torch.device,
) -> None:
    """Check each captured tensor against the shape in which the graph reads it."""
    *batch, m, n = shape
    for kind, capture in zip(graph.captures, captures, strict=True):
        rows, columns = graph.shape_of(kind, m, n)
        full = (groups, 1, columns) if kind.per_group else (*batch, rows, columns)
        check_captures([capture], full, device)
        if kind.per_group and (capture.dim() != 3 or surely(capture.shape[0] != groups)):
            raise InputError(f"a tensor captured per group must be [{groups}, 1, {columns}]")
        if kind.halves and (capture.dim() == 0 or surely(capture.shape[-1] != columns)):
            raise InputError(f"a tensor captured as two halves must have {columns} columns")


def check_not_sharded(tensors: Sequence[Tensor | None]) -> None:
    for tensor in tensors:
        if hasattr(tensor, "placements"):  # importing DTensor to ask would take a second
            raise UnsupportedError(
                "gemmtune's ops do not take a DTensor: "
                "call them on its to_local(), or inside local_map"
            )


def check_arguments(a: object, b: object, offs: object, epilogue: object, kernel: object) -> bool:
    """Check each argument's type, and a forced family's name. Say whether the tensors are plain."""
    plain = type(a) in PLAIN_TYPES and type(b) in PLAIN_TYPES
    if not plain:
        if not (isinstance(a, (Tensor, Scaled)) and isinstance(b, (Tensor, Scaled))):
            for operand in (a, b):
                if isinstance(operand, Proxy):
                    operand.tape.stop("a second product")
            kinds = f"{type(a).__name__} and {type(b).__name__}"
            raise InputError(f"a and b are {kinds}: pass two tensors")
        check_frozen("a", a)
        check_frozen("b", b)
    if offs is not None and type(offs) is not Tensor:
        if not isinstance(offs, Tensor):
            raise InputError(
                f"offs is a {type(offs).__name__}: pass an int32 tensor, then the epilogue, if any"
            )
        plain = False
    if epilogue is not None and not callable(epilogue):
        raise InputError(
            f"the epilogue is a {type(epilogue).__name__}: "
            "pass a function of the product, such as lambda acc: acc + bias"
        )
    if kernel is not None and kernel not in FAMILIES:
        raise InputError(f"kernel is {kernel!r}: use {', '.join(FAMILIES)}, or None")
    return plain
