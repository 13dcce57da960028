"""Where a captured tensor comes from: one that the function reads, through some views."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

VIEW_METHODS = {"view", "reshape", "unsqueeze"}
_VIEWS = {Tensor.__getitem__, *(getattr(Tensor, name) for name in VIEW_METHODS)}

View = tuple[Callable[..., Tensor], tuple[Any, ...]]  # an op, and its arguments after the tensor
Source = tuple[int, tuple[View, ...]]  # a place among the tensors read


def is_fixed_view(op: Any, arguments: Sequence[Any]) -> bool:
    """Whether the op, given these after the tensor, depends on no tensor's values."""
    return op in _VIEWS and all(map(_is_fixed, arguments))


def _is_fixed(argument: Any) -> bool:
    if type(argument) is slice:
        argument = argument.start, argument.stop, argument.step
    if type(argument) in (tuple, torch.Size):
        return all(map(_is_fixed, argument))
    return argument is None or argument is Ellipsis or type(argument) is int


def captures_from(tensors: Sequence[Tensor], sources: Sequence[Source]) -> list[Tensor]:
    captures = []
    for place, views in sources:
        tensor = tensors[place]
        for op, arguments in views:
            tensor = op(tensor, *arguments)
        captures.append(tensor)
    return captures
