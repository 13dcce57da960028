"""The ways to lay a sequence out over ranks, and the attention work that each gives a rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from gemmtune.core.errors import UnsupportedError
from gemmtune.torch_compat import distributed as compat
from gemmtune.validate.cp.balancer import PerDocumentBalancer, places

BLOCK = 128  # FlexAttention skips or computes whole blocks of this many queries and keys
TIE = 1.03  # times this close to the best may differ only by noise


class FixedOrder(compat.LoadBalancer):
    """A balancer with the given order, [1, tokens]."""

    def __init__(self, order: Tensor) -> None:
        self._order = order

    def order(self) -> Tensor:
        return self._order


@dataclass(frozen=True)
class Layout:
    """What a balancer gives each rank or, in `unavailable`, why it cannot take the documents.

    Work counts the query-key pairs that attend, and blocks the 128 x 128 tiles that hold any.
    Times are of attention's forward and backward passes, on a GPU.
    """

    balancer: str
    work_per_rank: tuple[int, ...] = ()
    blocks_per_rank: tuple[int, ...] = ()
    time_us_per_rank: tuple[float, ...] = ()
    unavailable: str | None = None


def make_balancer(name: str, docs: Sequence[int], world: int, device: Any = "cpu") -> Any:
    """Make the named balancer. Raises `UnsupportedError` if it cannot take these documents."""
    tokens = sum(docs)
    if name == "per-document":
        return PerDocumentBalancer(docs, world, device)
    if name == "none":
        return FixedOrder(torch.arange(tokens, device=device)[None])
    if name == "head-tail":
        _require(name, "a sequence length", [tokens], 2 * world)
        return compat.HeadTailBalancer(tokens, world, device)
    if name == "torch-per-document":
        _require(name, "document lengths", docs, 2 * world)
        return compat.PerDocumentBalancer([list(docs)], world, device)
    _require(name, "a sequence length", [tokens], BLOCK * world)
    used = _used_blocks(docs, torch.arange(tokens), 1).to(device)[None, None]
    first = used.argsort(dim=-1, descending=True, stable=True)
    mask = BlockMask.from_kv_blocks(used.sum(-1).int(), first.int())
    return compat.RoundRobinBalancer(mask, world)


def _require(name: str, what: str, lengths: Sequence[int], multiple: int) -> None:
    for length in lengths:
        if length % multiple:
            raise UnsupportedError(
                f"{name} needs {what} divisible by {multiple}, not {length}: use per-document"
            )


def layout_of(name: str, docs: Sequence[int], world: int) -> Layout:
    """Count the pairs and blocks that the named balancer gives each rank."""
    try:
        order = compat.balancer_indices(make_balancer(name, docs, world))[0].long()
    except UnsupportedError as error:
        return Layout(name, unavailable=str(error))
    work = (places(docs) + 1)[order].view(world, -1).sum(1)
    blocks = _used_blocks(docs, order, world).view(world, -1).sum(1)
    return Layout(name, tuple(work.tolist()), tuple(blocks.tolist()))


def _used_blocks(docs: Sequence[int], order: Tensor, world: int) -> Tensor:
    """Mark the blocks in which any pair attends, as [query blocks of all ranks, key blocks]."""
    tokens = len(order)
    starts = torch.arange(tokens) - places(docs)
    key_block = (order.argsort() // BLOCK).numpy()
    queries = [block for shard in order.view(world, -1) for block in shard.split(BLOCK)]
    used = torch.zeros(len(queries), -(-tokens // BLOCK), dtype=torch.bool)
    for row, block in zip(used.numpy(), queries, strict=True):
        # In each document, a block's last query sees every key that the others see.
        rising = block.sort().values
        for start, last in dict(zip(starts[rising].tolist(), rising.tolist(), strict=True)).items():
            row[key_block[start : last + 1]] = True
    return used


def recommend(layouts: Sequence[Layout]) -> tuple[str, str]:
    """Return the best balancer's name, and a clause that says why it is best.

    Each is judged by its busiest rank: on time, if all are timed; then on blocks; then on pairs.
    """
    usable = [layout for layout in layouts if not layout.unavailable]
    if len(usable) == 1:
        return usable[0].balancer, "the only one that can take these documents"
    if not all(layout.time_us_per_rank for layout in usable):
        chosen, reason = _least_counted(usable)
        return chosen.balancer, f"whose busiest rank {reason}; times were not measured"
    fastest = min(usable, key=_time_us)
    close = [layout for layout in usable if _time_us(layout) <= TIE * _time_us(fastest)]
    if len(close) == 1:
        return fastest.balancer, f"whose slowest rank takes the least time, {_time_us(fastest)} us"
    chosen, reason = _least_counted(close)
    return chosen.balancer, (
        f"whose busiest rank, among the {len(close)} balancers within {TIE - 1:.0%} of the best "
        f"time, {reason}; its slowest takes {_time_us(chosen)} us, and the best time is "
        f"{_time_us(fastest)} us, {fastest.balancer}'s"
    )


def _time_us(layout: Layout) -> float:
    return max(layout.time_us_per_rank)


def _least_counted(layouts: Sequence[Layout]) -> tuple[Layout, str]:
    """Pick the layout with the fewest blocks and then pairs, and say what set it apart."""

    def counts(layout: Layout) -> tuple[int, int]:
        return max(layout.blocks_per_rank), max(layout.work_per_rank)

    first, second, *_ = sorted(layouts, key=counts)
    blocks, work = counts(first)
    if blocks < counts(second)[0]:
        return first, f"computes the fewest blocks ({blocks})"
    if work < counts(second)[1]:
        return first, f"ties for the fewest blocks ({blocks}), and of those has the least work"
    return first, f"ties with {second.balancer}'s for the fewest blocks ({blocks}), and in work"


def torch_layout_warning() -> str | None:
    """Try torch's per-document balancer, and return a warning if it balances wrongly."""
    work = layout_of("torch-per-document", (4, 12), 2).work_per_rank
    if work[0] == work[1]:
        return None
    return (
        f"torch {torch.__version__}'s per-document balancer lays tokens out by document instead of "
        f"by rank: documents 4,12 on 2 ranks get work {work[0]} and {work[1]}, not 44 and 44. Use "
        "gemmtune.validate.PerDocumentBalancer"
    )
