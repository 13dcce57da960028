"""What each rank of `validate cp` does."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from gemmtune.torch_compat.distributed import (
    balancer_indices,
    context_parallel_shard,
    keep_gpu_busy,
)
from gemmtune.validate.compare import TOLERANCE, Deviation, merged, off_by, row_errors
from gemmtune.validate.compiled import CompiledFunction
from gemmtune.validate.cp import attention
from gemmtune.validate.cp.attention import SEQUENCE_DIM
from gemmtune.validate.cp.layouts import BLOCK, FixedOrder, make_balancer
from gemmtune.validate.ranks.rank import Rank

HEAD_SIZE = 64
GPU_HEADS, CPU_HEADS = 8, 2
TIMED_RUNS = 9
HEAD_START_CYCLES = 10_000_000  # for the host to queue both passes, so that it is not what is timed
EAGER_MASK_PAIRS = 1 << 28  # a larger mask is built by a compiled kernel, which never holds it


@dataclass(frozen=True)
class RankJob:
    """What each rank is asked to run: attention if `attend`, and a timing of each of `timed`."""

    docs: tuple[int, ...]
    balancer: str
    backend: str
    attend: bool = True
    timed: tuple[str, ...] = ()


@dataclass(frozen=True)
class RankResult:
    """One rank's findings: the pairs in its mask, the tokens not restored, errors and times."""

    work: int
    misplaced: int
    outputs: Deviation
    gradients: Deviation
    times_us: dict[str, float]


def run(rank: Rank, job: RankJob) -> RankResult:
    """Shard the sequence, run attention on this rank's part, and compare it with the reference."""
    rank.stage("sharding the sequence")
    tokens = sum(job.docs)
    balancer = make_balancer(job.balancer, job.docs, rank.world, rank.device)
    [positions] = _shard(rank, [torch.arange(tokens, device=rank.device)[None]], 1, balancer)
    positions = positions[0]
    rearranged = torch.cat(rank.gather(positions.cpu()))
    restored = rearranged[balancer_indices(balancer, restore=True)[0].cpu()]
    misplaced = int((restored != torch.arange(tokens)).sum())
    if not job.attend:
        work = _work(attention.document_mask(job.docs, rank.device), positions, tokens)
        return RankResult(work, misplaced, Deviation(), Deviation(), {})

    mask = _sharded_mask(rank, job.docs, balancer)
    work = _work(mask.mask_mod, torch.arange(len(positions), device=rank.device), tokens)
    whole = _inputs(rank, tokens)
    rank.stage("compiling and running attention")
    got = _attend(rank, job.backend, _shard(rank, whole, SEQUENCE_DIM, balancer), mask)
    rank.stage("computing the reference")
    expected = attention.reference(job.docs, *whole)
    out, *gradients = (
        _compare(name, rank, mine, right[:, :, positions], positions)
        for name, mine, right in zip(("the output", "dq", "dk", "dv"), got, expected, strict=True)
    )
    return RankResult(work, misplaced, out, merged(gradients), _times_us(rank, job, whole))


def _inputs(rank: Rank, tokens: int) -> list[Tensor]:
    """Make q, k, v and the output's gradient, the same on every rank."""
    on_gpu = rank.placement.on_gpu
    heads, dtype = (GPU_HEADS, torch.bfloat16) if on_gpu else (CPU_HEADS, torch.float32)
    generator = torch.Generator(rank.device).manual_seed(0)
    shape = (1, heads, tokens, HEAD_SIZE)
    return [
        torch.randn(shape, generator=generator, device=rank.device, dtype=dtype) for _ in range(4)
    ]


def _shard(rank: Rank, buffers: list[Any], dim: int, balancer: Any) -> list[Any]:
    return context_parallel_shard(rank.mesh, buffers, [dim] * len(buffers), balancer)


def _sharded_mask(rank: Rank, docs: Sequence[int], balancer: Any) -> BlockMask:
    """Make the mask of this rank's queries against the rearranged keys of all ranks."""
    tokens = sum(docs)
    share = tokens // rank.world
    whole = attention.document_mask(docs, rank.device)
    small = share * tokens <= EAGER_MASK_PAIRS
    with torch.compiler.set_stance("force_eager" if small else "default"):
        if share % BLOCK == 0:
            # torch reads only the mask's function and sizes, so its blocks need not be worked out.
            blocks = torch.zeros(1, 1, tokens // BLOCK, dtype=torch.int32, device=rank.device)
            indices = blocks[..., None].repeat(1, 1, 1, tokens // BLOCK)
            unsharded = BlockMask.from_kv_blocks(blocks, indices, mask_mod=whole)
            return _shard(rank, [unsharded], SEQUENCE_DIM, balancer)[0]

        # torch refuses to shard a mask whose last block on a rank is ragged.
        keys = balancer_indices(balancer)[0]
        queries = keys.view(rank.world, share)[rank.index].clone()

        def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return whole(batch, head, queries[query], keys[key])

        create = torch.compile(create_block_mask, dynamic=False)
        return create(mask, 1, 1, share, tokens, device=rank.device)


def _work(mask: attention.MaskMod, queries: Tensor, tokens: int) -> int:
    """Count the pairs that the mask allows for these queries."""
    zero, keys = queries.new_zeros(()), torch.arange(tokens, device=queries.device)
    parts = queries.split(max(1, attention.REFERENCE_SCORES // tokens))
    return sum(int(mask(zero, zero, part[:, None], keys).count_nonzero()) for part in parts)


def _attend(rank: Rank, backend: str, shards: list[Tensor], mask: BlockMask) -> list[Tensor]:
    """Run compiled, sharded attention, and return the output and the gradients of q, k and v."""
    *plain, dout = (shard.contiguous() for shard in shards)
    leaves = [shard.detach().requires_grad_() for shard in plain]
    group = rank.mesh.get_group().group_name
    flex = CompiledFunction(attention.sharded_flex, backend)
    if rank.placement.on_gpu:
        out = differentiable = flex(*leaves, mask, group)
    else:
        # FlexAttention has no backward pass on a CPU.
        out = flex(*plain, mask, group)
        dense_mask = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device=rank.device)
        differentiable = CompiledFunction(attention.sharded_dense, backend)(
            *leaves, dense_mask, group
        )
    return [out.detach(), *torch.autograd.grad(differentiable, leaves, dout)]


def _compare(name: str, rank: Rank, got: Tensor, expected: Tensor, positions: Tensor) -> Deviation:
    """Compare this rank's tokens with the reference, and name the worst if it is too far off."""
    # A token's heads form one row: in one head, a gradient can be small through cancellation.
    errors = row_errors(*(part[0].transpose(0, 1).flatten(1) for part in (got, expected)))
    error, token = float(errors.max()), int(positions[errors.argmax()])
    if error <= TOLERANCE[got.dtype]:
        return Deviation(error)
    return Deviation(error, f"{name} of token {token}, on rank {rank.index}, {off_by(error)}")


def _times_us(rank: Rank, job: RankJob, whole: list[Tensor]) -> dict[str, float]:
    """Time attention under each balancer, with no collective, which would even out the ranks."""
    flex = CompiledFunction(attention.flex, job.backend)
    times = {}
    for name in job.timed:
        rank.stage(f"timing {name}")
        # As one type and dtype, all balancers share one compiled function.
        order = balancer_indices(make_balancer(name, job.docs, rank.world, rank.device)).long()
        mask = _sharded_mask(rank, job.docs, FixedOrder(order.clone()))
        mine = order.view(rank.world, -1)[rank.index]
        q, k, v, dout = whole
        leaves = [q[:, :, mine], k[:, :, order[0]], v[:, :, order[0]]]
        leaves = [leaf.contiguous().requires_grad_() for leaf in leaves]
        arguments = (flex, leaves, mask, dout[:, :, mine].contiguous())
        _time_us(*arguments)
        # Ranks may share a GPU, so they take turns.
        for turn in range(rank.world):
            rank.synchronize()
            if turn == rank.index:
                times[name] = statistics.median(_time_us(*arguments) for _ in range(TIMED_RUNS))
        rank.synchronize()
    return times


def _time_us(flex: CompiledFunction, leaves: list[Tensor], mask: BlockMask, dout: Tensor) -> float:
    """Time one forward and backward pass on the GPU."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(HEAD_START_CYCLES)
    start.record()
    torch.autograd.grad(flex(*leaves, mask), leaves, dout)
    end.record()
    end.synchronize()
    return round(start.elapsed_time(end) * 1000, 1)
