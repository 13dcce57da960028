"""Whether the shards of a grouped GEMM can run, and what DTensor would do with them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gemmtune.core.dtypes import ITEM_BYTES, InputDtype
from gemmtune.core.errors import InputError
from gemmtune.workloads.fields import shown, whole

ALIGNMENT_BYTES = 16

Placement = int | Literal["replicate", "partial"]  # a number is the dimension that is sharded
Shape = tuple[int, ...]

_R: Placement = "replicate"
_ALWAYS: list[tuple[Placement, Placement]] = [(_R, _R), ("partial", _R), (_R, "partial")]
# The placements of a and b that DTensor multiplies where they lie, by their numbers of dimensions.
# None splits the axis that the offsets split, or the groups that they index.
_RULES: dict[tuple[int, int], list[tuple[Placement, Placement]]] = {
    (2, 3): [*_ALWAYS, (_R, 2), (1, 1)],
    (3, 2): [*_ALWAYS, (1, _R), (2, 0)],
    (2, 2): [*_ALWAYS, (_R, 1), (0, _R)],
    (3, 3): [*_ALWAYS, (_R, 2), (1, _R), (2, 1), (0, 0)],
}


@dataclass(frozen=True)
class Operand:
    """A whole operand of `grouped_mm` and its placement on a mesh, for `check_sharding`.

    Args:
        shape: The 2 or 3 sizes of the unsharded tensor, as `grouped_mm` sees it.
        placements: For each dimension of the mesh, a dimension to shard, `replicate` or `partial`.
        transposed: Whether it is the `.mT` of a contiguous tensor. If not, it is contiguous.

    Example:
        >>> from gemmtune.validate import Operand
        >>> Operand((64, 1408, 2048), placements=(0,), transposed=True).placements
        (0,)
    """

    shape: Shape
    placements: tuple[Placement, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Shard:
    """A shape that some rank holds. `fault` says how it breaks the stride rule, if it does."""

    operand: Literal["a", "b"]
    shape: Shape
    fault: str | None


@dataclass(frozen=True)
class Verdict:
    """The shards of both operands, and why DTensor would silently gather one, if it would."""

    shards: tuple[Shard, ...]
    replicated: str | None

    @property
    def fault(self) -> str | None:
        """Why some rank could not multiply its own shards, as under `local_map`."""
        return next((shard.fault for shard in self.shards if shard.fault), None)


def check_sharding(a: Operand, b: Operand, dtype: InputDtype, mesh: Sequence[int]) -> Verdict:
    """Check whether the shards of `grouped_mm(a, b)` can be multiplied where they lie.

    Args:
        a, b: The operands and their placements.
        dtype: The operands' dtype, such as `bfloat16`.
        mesh: The size of each dimension of the device mesh.

    Returns:
        A verdict. Its `fault` says which shard has a misaligned stride, and `replicated` says why
        DTensor would silently gather an operand. Each is `None` if all is well.

    Raises:
        InputError: If a shape, a placement or the mesh is malformed, or the operands differ in K.

    Example:
        >>> from gemmtune.validate import Operand, check_sharding
        >>> rows = Operand((4096, 1408), placements=(1,))
        >>> weights = Operand((64, 1408, 2048), placements=(1,), transposed=True)
        >>> check_sharding(rows, weights, "bfloat16", mesh=(8,)).fault is None
        True
        >>> check_sharding(rows, weights, "bfloat16", mesh=(32,)).fault.partition(", and")[0]
        'a shard of a, [4096, 44], has a stride of 88 bytes'
    """
    mesh = [whole(size, "a mesh size") for size in mesh]
    _check_operand("a", a, len(mesh))
    _check_operand("b", b, len(mesh))
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"a is {list(a.shape)} and b is {list(b.shape)}: give them the same K")
    shards = (*_shards("a", a, dtype, mesh), *_shards("b", b, dtype, mesh))
    return Verdict(shards, _why_replicated(a, b, dtype, mesh))


def _check_operand(name: str, operand: Operand, mesh_dims: int) -> None:
    dims = len(operand.shape)
    if dims not in (2, 3):
        raise InputError(f"{name} has {dims} dimensions: give it 2 or 3")
    for size in operand.shape:
        whole(size, f"a size of {name}")
    if len(operand.placements) != mesh_dims:
        raise InputError(f"{name} needs a placement for each of the mesh's {mesh_dims} dimensions")
    for placement in operand.placements:
        if placement not in ("replicate", "partial", *range(dims)):
            raise InputError(
                f"{name} has the placement {shown(placement)}: use replicate, partial or a "
                f"dimension from 0 to {dims - 1}"
            )


def _shards(
    name: Literal["a", "b"], operand: Operand, dtype: InputDtype, mesh: Sequence[int]
) -> Iterator[Shard]:
    """Each distinct shape that some rank holds of the operand."""
    sizes = [{size} for size in operand.shape]
    for placement, ranks in zip(operand.placements, mesh, strict=True):
        if isinstance(placement, int):
            sizes[placement] = {part for size in sizes[placement] for part in _chunks(size, ranks)}
    for shape in sorted(itertools.product(*sizes), reverse=True):
        stride_bytes = max(1, shape[-2 if operand.transposed else -1]) * ITEM_BYTES[dtype]
        fault = (
            f"a shard of {name}, {list(shape)}, has a stride of {stride_bytes} bytes, and "
            f"grouped_mm needs a multiple of {ALIGNMENT_BYTES}"
        )
        yield Shard(name, shape, fault if stride_bytes % ALIGNMENT_BYTES else None)


def _chunks(size: int, ranks: int) -> set[int]:
    """The sizes that `torch.chunk` gives the ranks: full, and perhaps short or empty."""
    full = -(-size // ranks)
    if not full:
        return {0}
    return {max(0, min(full, size - rank * full)) for rank in (0, (size - 1) // full, ranks - 1)}


def _why_replicated(a: Operand, b: Operand, dtype: InputDtype, mesh: Sequence[int]) -> str | None:
    """Why DTensor would gather an operand before multiplying, or `None` if it would not."""
    pairs = []
    for dim, given in enumerate(zip(a.placements, b.placements, strict=True)):
        # A rank cuts its piece out of a replicated operand with no collective.
        rules = [
            rule
            for rule in _RULES[len(a.shape), len(b.shape)]
            if mesh[dim] == 1 or all(g in (_R, r) for g, r in zip(given, rule, strict=True))
        ]
        if not rules:
            return (
                f"DTensor has no rule for a {_describe(given[0])} and b {_describe(given[1])} "
                f"(mesh dimension {dim}): multiply the shards under local_map"
            )
        pairs.append(rules[0])
    used_a = Operand(a.shape, tuple(pair[0] for pair in pairs), a.transposed)
    used_b = Operand(b.shape, tuple(pair[1] for pair in pairs), b.transposed)
    shards = (*_shards("a", used_a, dtype, mesh), *_shards("b", used_b, dtype, mesh))
    return Verdict(shards, None).fault


def _describe(placement: Placement) -> str:
    if isinstance(placement, int):
        return f"sharded on dimension {placement}"
    return "replicated" if placement == _R else placement
