"""Per-document head-tail balancing of causal attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE
from gemmtune.torch_compat.distributed import LoadBalancer
from gemmtune.validate.cp.documents import checked_lengths
from gemmtune.workloads.fields import whole


class PerDocumentBalancer(LoadBalancer):
    """A `load_balancer` for torch's context parallelism that gives each rank equal attention work.

    Every rank gets the same number of tokens. Work is exactly even if each length divides by
    `2 * world_size`; otherwise ranks differ by less than `2 * world_size` query-key pairs.

    Args:
        lengths: The document lengths of one sequence, or a list of them for each of a batch.
        world_size: The number of ranks that share a sequence.
        device: Where `order()` is kept.

    Raises:
        InputError: If a length is not a positive integer, the tokens do not divide over the ranks,
            or the sequences of a batch differ in length.

    Example:
        >>> from gemmtune.validate import PerDocumentBalancer
        >>> PerDocumentBalancer([4, 4], world_size=2).order().view(2, -1).tolist()
        [[0, 3, 4, 7], [1, 2, 5, 6]]
    """

    def __init__(
        self,
        lengths: Sequence[int] | Sequence[Sequence[int]] | Tensor,
        world_size: int,
        device: str | torch.device = "cpu",
    ) -> None:
        world = whole(world_size, "world_size")
        rows: Any = list(lengths)
        if not rows or not all(map(_is_list, rows)):
            rows = [rows]
        batch = [checked_lengths(row, world, MAX_SIZE) for row in rows]
        totals = sorted({sum(row) for row in batch})
        if len(totals) > 1:
            raise InputError(
                f"the batch has sequences of {totals[0]} and {totals[-1]} tokens: pad them to one "
                "length"
            )
        orders = [_owners(row, world).argsort(stable=True) for row in batch]
        self._order = torch.stack(orders).to(device)

    def order(self) -> Tensor:
        """Return the permutation, [batch, tokens]: rank 0's positions, then rank 1's, and so on."""
        return self._order


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def places(lengths: Sequence[int]) -> Tensor:
    """Each token's position in its document, from 0."""
    sizes = torch.tensor(lengths, device="cpu")
    starts = sizes.cumsum(0) - sizes
    return torch.arange(sum(lengths), device="cpu") - starts.repeat_interleave(sizes)


def _owners(lengths: Sequence[int], world: int) -> Tensor:
    """Assign each token to a rank.

    A document is cut into `2 * world` equal chunks, and rank r takes the r-th from each end. The
    tokens that do not fit are taken from its start, where they are cheapest. Those of all
    documents are then dealt back and forth over the ranks, in order of cost.
    """
    sizes = torch.tensor(lengths, device="cpu")
    place, length = places(lengths), sizes.repeat_interleave(sizes)
    spare = length % (2 * world)
    turn = (place - spare) // (length // (2 * world)).clamp(min=1)
    loose = (place < spare).nonzero().flatten()
    dealt = loose[place[loose].argsort(stable=True)]
    turn[dealt] = torch.arange(len(dealt), device="cpu") % (2 * world)
    return torch.minimum(turn, 2 * world - 1 - turn)
