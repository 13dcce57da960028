"""Reading ATen's scaled GEMMs, with a scale for each tensor or for each row and column.

Their scales are viewed with the operands' axes, as `Scaled` has them. Where the offsets split K,
each group has its own scales, which no `Scaled` can hold: they multiply the product instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.functional import ScalingType, SwizzleType

from gemmtune.core.errors import UnsupportedError
from gemmtune.torch_compat import is_static, surely
from gemmtune.torch_compat.compile import OpOverload, argument_names, aten, value_of

# The second versions are what `F.scaled_mm` and `F.scaled_grouped_mm` call.
SCALED_NAMES = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")

_RECIPES = (ScalingType.TensorWise.value, ScalingType.RowWise.value)
_VIEW = "gemmtune_view"  # in the meta of the nodes that are added here


class ScaledCall(NamedTuple):
    """The arguments of a scaled GEMM's node."""

    a: Node
    b: Node
    a_scale: Node
    b_scale: Node
    offs: Node | None
    bias: Node | None
    fast_accum: bool | None


def read_scaled(node: Node) -> ScaledCall:
    """Read a scaled GEMM. Raises `UnsupportedError`, with the reason, if no kernel takes it."""
    assert isinstance(node.target, OpOverload)
    given: dict[str, Any] = dict(zip(argument_names(node.target), node.args, strict=False))
    given |= node.kwargs
    scales = _only_scale(given, "a"), _only_scale(given, "b")
    options = given.get("offs"), given.get("bias"), given.get("use_fast_accum")
    call = ScaledCall(given["self"], given["mat2"], *scales, *options)
    if not all(isinstance(value_of(each), Tensor) for each in (node, *call[:4])):
        raise UnsupportedError("an earlier pass left its shapes unknown")
    for what, nodes, wanted in (
        ("operand", call[:2], torch.float8_e4m3fn),
        ("scale", scales, torch.float32),
        ("result", [node], torch.bfloat16),
    ):
        for dtype in (value_of(each).dtype for each in nodes):
            if dtype != wanted:
                raise UnsupportedError(f"its {what} is {dtype}, and only {wanted} is taken")
    if call.bias is not None and "grouped" in str(node.target):
        raise UnsupportedError("it is a grouped GEMM with a bias")
    if given.get("scale_result") is not None or given.get("contraction_dim"):
        raise UnsupportedError("it has a scale_result or a contraction_dim")
    return call


def _only_scale(given: dict[str, Any], side: str) -> Node:
    """An operand's scale. The second versions list scales, each with a recipe and a swizzle."""
    scale = given[f"scale_{side}"]
    if isinstance(scale, Node):
        return scale
    recipes, swizzles = given[f"recipe_{side}"], given[f"swizzle_{side}"]
    is_plain = all(swizzle == SwizzleType.NO_SWIZZLE.value for swizzle in swizzles)
    if len(scale) != 1 or len(recipes) != 1 or recipes[0] not in _RECIPES or not is_plain:
        raise UnsupportedError("its scales are in blocks: use gemmtune.Scaled for those")
    return scale[0]


def viewed_scales(node: Node, call: ScaledCall, form: str) -> tuple[Node, Node]:
    """Add views of the scales before the GEMM's node: [..., M, 1] and [..., 1, N], or [1, 1]."""
    with node.graph.inserting_before(node):
        return _viewed(call.a_scale, call.a, -2, form), _viewed(call.b_scale, call.b, -1, form)


def _viewed(scale: Node, operand: Node, axis: int, form: str) -> Node:
    """View an operand's scale. `axis` is the operand's M or N."""
    shape, sizes = value_of(scale).shape, value_of(operand).shape
    depth = -3 - axis
    if form == "dense" and all(surely(size == 1) for size in shape):
        return _added(aten.reshape.default, scale, [1, 1])
    if form == "ragged_k" and len(shape) == 1:
        size: Any = sizes[axis]
        size = int(size) if is_static(size) else _added(aten.sym_size.int, operand, axis + 2)
        by_group = _added(aten.reshape.default, scale, [-1, size])
        return _added(aten.unsqueeze.default, by_group, depth)
    viewed = scale if form == "dense" else _added(aten.unsqueeze.default, scale, depth)
    shape = value_of(viewed).shape
    if len(shape) != len(sizes) or not surely(shape[depth] == 1):
        raise UnsupportedError("its scales are in blocks: use gemmtune.Scaled for those")
    if not surely(shape[axis] == sizes[axis]):
        raise UnsupportedError("it may not have a scale for each row and column")
    return viewed


def _added(op: OpOverload, source: Node, argument: Any) -> Node:
    node = source.graph.call_function(op, (source, argument))
    values: Any = torch.fx.node.map_arg(node.args, value_of)
    node.meta |= {"val": op(*values), _VIEW: True}
    return node


def erase_unused_views(graph: Graph) -> None:
    """Erase the views that were added for GEMMs which were then left to Inductor."""
    for node in reversed(list(graph.nodes)):
        if node.meta.pop(_VIEW, False) and not node.users:
            graph.erase_node(node)
