"""An epilogue graph in torch ops: the reference, the CPU path, and what autograd differentiates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemmtune.core.epilogue import POINTWISE, Epilogue
from gemmtune.kernels.layout import DTYPES

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
    "float": lambda value: value.float(),
}
_OPS = {op: _RENAMED.get(op) or getattr(torch, op) for op in POINTWISE}


def evaluate(
    graph: Epilogue, acc: Tensor, captures: Sequence[Tensor], scalars: Sequence[float]
) -> list[Tensor]:
    """The graph's outputs for the fp32 product `acc`, each with its shape and its own dtype."""
    values: list[Tensor] = []
    for node in graph.nodes:
        args = [values[arg] for arg in node.args]
        match node.op, node.index:
            case "acc", _:
                value = acc
            case "capture", int(index):
                value = captures[index]
                value = value if value.dtype == torch.bool else value.float()
            case "scalar", int(index):
                value = acc.new_full((), scalars[index])
            case "constant", _:
                value = acc.new_full((), node.value or 0.0)
            case "cast", _:
                value = args[0].to(DTYPES[str(node.dtype)]).float()
            case op, _:
                value = _OPS[op](*args)
        values.append(value)
    return [values[out.node].to(DTYPES[out.dtype]).expand_as(acc) for out in graph.outputs]
