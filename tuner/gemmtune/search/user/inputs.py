"""The inputs that a user's kernel is verified and timed on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import InputError, first_line
from gemmtune.core.user_call import CPU_ELEMENTS, UserCall
from gemmtune.kernels.user.arguments import allocate_arguments, tensors_in
from gemmtune.kernels.user.definition import Arguments, Definition
from gemmtune.search.verify.guard_bands import GuardedAllocator


def make_arguments(
    definition: Definition, call: UserCall, rows: int, device: torch.device
) -> Arguments:
    """Make seeded arguments for a user's kernel, and let its `inputs` hook replace any.

    Every tensor lies between guard bands, and one that is only stored to starts as NaN.
    """
    if device.type == "cpu" and call.elements(rows) > CPU_ELEMENTS:
        raise InputError(f"a CPU tunes a kernel on at most {CPU_ELEMENTS:,} elements: use a GPU")
    if device.type == "cuda":
        _provide_scratch(device)
    torch.manual_seed(0)
    arguments = allocate_arguments(definition, call, rows, device, GuardedAllocator())
    access, tensors = definition.access, tensors_in(arguments)
    for name, tensor in tensors.items():
        if name in definition.reset_to_zero:
            distinct(tensor).zero_()
        elif name in access.read or name not in access.written:
            distinct(tensor).copy_(_values_like(distinct(tensor), name in access.written))
    if definition.inputs:
        for name, value in answer_of(definition, "inputs", arguments | tensors).items():
            if name in tensors:
                _fill(name, tensors[name], value)
            else:
                arguments[name] = value
    return arguments


def answer_of(definition: Definition, hook: str, arguments: Arguments) -> Mapping[str, Any]:
    """Call the user's `inputs` or `reference` hook, and check that it returns arguments by name."""
    try:
        answer = getattr(definition, hook)(arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"`{hook}` raised {type(error).__name__}: {first_line(error)}") from None
    if not isinstance(answer, Mapping):
        raise InputError(f"`{hook}` returned a {type(answer).__name__}: return a dict, by argument")
    for name in answer:
        if name not in definition.arg_names:
            raise InputError(f"`{hook}` returned {name!r}, which is no argument of the kernel")
    return answer


def distinct(tensor: Tensor) -> Tensor:
    """A view without the repeats of an expanded tensor, which could not be written to."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _values_like(tensor: Tensor, is_written: bool) -> Tensor:
    """Random values for a tensor: normal floats, or integers that are safe as indices."""
    shape, device = tensor.shape, tensor.device
    if tensor.is_floating_point():
        return torch.randn(shape, device=device)
    # A wide integer may be an index, or if it is written too, a lock. A narrow one is data.
    most = 127 if tensor.itemsize == 1 and tensor.dtype != torch.bool else 0 if is_written else 1
    return torch.randint(most + 1, shape, device=device)


def _fill(name: str, tensor: Tensor, value: Any) -> None:
    """Copy what the `inputs` hook gave into an argument, broadcasting it."""
    try:
        values = torch.as_tensor(value).expand(tensor.shape)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"`inputs` must give {name} the shape {list(tensor.shape)}") from None
    kept = values[tuple(map(slice, distinct(tensor).shape))]
    distinct(tensor).copy_(kept.clone())  # it may be a view of the tensor itself


def _provide_scratch(device: torch.device) -> None:
    """Give Triton the allocator that tensor descriptors need, which a job would set itself."""
    import triton

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
