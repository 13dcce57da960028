"""A site's formulas, made into the arguments and the grid of a launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmtune.core import formula
from gemmtune.core.errors import InputError
from gemmtune.core.user_call import UserCall
from gemmtune.kernels.contract import Allocate
from gemmtune.kernels.user.definition import Arguments, Definition
from gemmtune.kernels.user.sites import OPTIONS, is_descriptor


def allocate_arguments(
    definition: Definition, call: UserCall, rows: int, device: torch.device, allocate: Allocate
) -> Arguments:
    """The arguments of a call at this row count, with tensors that are not filled."""
    arguments: Arguments = {}
    for buffer in call.tensors:
        shape, strides = buffer.layout(rows)
        tensor = allocate(shape, strides, dtype=dtype_named(buffer.dtype), device=device)
        arguments[buffer.name] = _descriptor(tensor, buffer.block) if buffer.block else tensor
    for name, text in (*call.values, *call.samples):
        arguments[name] = value_of(text, {"rows": rows})
    for name, value in arguments.items():
        is_option = name in OPTIONS and isinstance(value, int | None)
        if name not in definition.arg_names and not is_option:
            raise InputError(f"{call.kernel} takes no argument {name}")
    return arguments


def grid_of(call: UserCall, rows: int) -> Callable[[Arguments], tuple[int, ...]]:
    """The call's grid at this row count, as the function that Triton takes."""

    def grid(meta: Arguments) -> tuple[int, ...]:
        return tuple(formula.evaluate(text, meta | {"rows": rows}) for text in call.grid)

    return grid


def tensors_in(arguments: Arguments) -> dict[str, Tensor]:
    """The tensors among the arguments, including those behind descriptors."""
    found = {n: v.base if is_descriptor(v) else v for n, v in arguments.items()}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def gpu_of_descriptors(arguments: Arguments) -> int | None:
    """The GPU that the tensor descriptors lie on, if there are any on an NVIDIA one.

    Triton encodes them before its launcher has given a new thread a CUDA context.
    """
    gpus = (v.base.get_device() for v in arguments.values() if is_descriptor(v) and v.base.is_cuda)
    return None if torch.version.hip else next(gpus, None)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"torch has no dtype {name}")
    return dtype


def value_of(text: str, names: formula.Names) -> Any:
    """A formula's value, with names of dtypes turned into Triton's own."""

    def convert(value: Any) -> Any:
        if isinstance(value, formula.DtypeName):
            import triton.language as tl

            if not tl.dtype.is_dtype(value):
                raise InputError(f"Triton has no dtype {value[:80]!r}")
            return tl.dtype(str(value))
        return tuple(map(convert, value)) if isinstance(value, tuple) else value

    return convert(formula.evaluate(text, names))


def _descriptor(tensor: Tensor, block: tuple[int, ...]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))
