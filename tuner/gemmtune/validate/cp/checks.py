"""`validate cp`: runs the ranks, and judges what they found."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from gemmtune.core.errors import InputError
from gemmtune.validate.compare import compared
from gemmtune.validate.cp.layouts import BLOCK, Layout, layout_of, recommend, torch_layout_warning
from gemmtune.validate.cp.run import RankJob, RankResult, run
from gemmtune.validate.ranks.launch import RankError, run_ranks
from gemmtune.validate.ranks.placement import place
from gemmtune.validate.report import Check, Report, finished, judged, unfinished
from gemmtune.validate.specs import BALANCERS, CpSpec, default_backend

MAX_DENSE_TOKENS = 8192  # without a fused kernel, attention holds every score
MAX_IMBALANCE = 1.1
# In 64ths of the sequence: one long document among short ones, as in packed training data.
DEFAULT_MIX = (2, 8, 1, 36, 4, 13)
CHECKS = ("restore", "balance", "outputs", "gradients")


@dataclass(frozen=True, kw_only=True)
class CpReport(Report):
    """The `Report` that `validate_cp` returns.

    Attributes:
        docs: The documents' lengths.
        balancer: The balancer that was checked.
        work_per_rank: The query-key pairs in each rank's mask. Empty if the ranks did not finish.
        time_us_per_rank: Each rank's time for attention, forward and backward. Empty if untimed.
        layouts: For every balancer, the work, blocks and time that it gives each rank.
        recommended: The best balancer for these documents.
        recommended_because: A clause that says what set it apart.

    Example:
        >>> from gemmtune.validate import CpSpec, validate_cp
        >>> report = validate_cp(CpSpec(docs=(4, 12), balancer="none", device="cpu"))
        >>> report.work_per_rank, report.recommended
        ((20, 68), 'per-document')
    """

    docs: tuple[int, ...]
    balancer: str
    work_per_rank: tuple[int, ...]
    time_us_per_rank: tuple[float, ...]
    layouts: tuple[Layout, ...]
    recommended: str
    recommended_because: str


def validate_cp(spec: CpSpec) -> CpReport:
    """Run compiled, context-parallel attention on local ranks, and check it against fp32.

    Args:
        spec: The documents, the balancer, and where to run.

    Returns:
        The report. A wrong result, or a rank that dies or hangs, is a failed check in it.

    Raises:
        InputError: Before any rank starts, if the device is missing or the balancer cannot take
            the documents.

    Example:
        >>> from gemmtune.validate import CpSpec, validate_cp
        >>> report = validate_cp(CpSpec(docs=(4, 12), device="cpu"))
        >>> report.ok, report.check("balance").detail
        (True, 'work per rank is 44, 44')
    """
    started = time.monotonic()
    placement = place(spec.world, spec.device)
    docs = spec.docs or _default_docs(spec.world, placement.on_gpu)
    layouts = {name: layout_of(name, docs, spec.world) for name in BALANCERS}
    if reason := layouts[spec.balancer].unavailable:
        raise InputError(reason)
    backend = spec.backend or default_backend(placement.on_gpu)
    fused = placement.on_gpu and backend != "aot_eager"
    timed = tuple(name for name in BALANCERS if fused and not layouts[name].unavailable)
    job = RankJob(docs, spec.balancer, backend, fused or sum(docs) <= MAX_DENSE_TOKENS, timed)
    try:
        results = run_ranks(run, job, placement, spec.timeout_s)
    except RankError as error:
        results, checks = [], unfinished(str(error), CHECKS)
    else:
        checks = (finished(spec.world), *judge(job, results, placement.on_gpu))
        for name in timed:
            times = tuple(result.times_us[name] for result in results)
            layouts[name] = dataclasses.replace(layouts[name], time_us_per_rank=times)
    recommended, because = recommend(list(layouts.values()))
    return CpReport(
        workload="cp",
        world=spec.world,
        transport=placement.transport,
        device=placement.device_name,
        backend=backend,
        torch=str(torch.__version__),
        seconds=round(time.monotonic() - started, 1),
        checks=checks,
        warnings=tuple(filter(None, [torch_layout_warning()])),
        docs=docs,
        balancer=spec.balancer,
        work_per_rank=tuple(result.work for result in results),
        time_us_per_rank=layouts[spec.balancer].time_us_per_rank,
        layouts=tuple(layouts.values()),
        recommended=recommended,
        recommended_because=because,
    )


def _default_docs(world: int, on_gpu: bool) -> tuple[int, ...]:
    """Document lengths that total about 16384 tokens on a GPU, and one block a rank on a CPU."""
    blocks = 128 // world if on_gpu else 1
    return tuple(part * world * blocks * BLOCK // sum(DEFAULT_MIX) for part in DEFAULT_MIX)


def judge(job: RankJob, results: Sequence[RankResult], on_gpu: bool) -> Iterator[Check]:
    """Turn the ranks' results into checks."""
    misplaced = max(result.misplaced for result in results)
    fault = f"restoring leaves {misplaced} tokens out of place" if misplaced else None
    yield judged("restore", [fault], f"all {sum(job.docs)} tokens return to their places")
    yield _balance(job, [result.work for result in results])
    if not job.attend:
        reason = f"more than {MAX_DENSE_TOKENS} tokens need a GPU and Inductor"
        yield from (Check(name, "skipped", reason) for name in CHECKS[2:])
        return
    yield compared("outputs", [result.outputs for result in results])
    gradients = [result.gradients for result in results]
    if on_gpu:
        yield compared("gradients", gradients)
    else:
        yield compared("gradients", gradients, "through dense attention with the sharded mask")
        yield Check("flex backward", "skipped", "FlexAttention has no backward pass on a CPU")


def _balance(job: RankJob, work: list[int]) -> Check:
    """Check that the ranks' masks hold all of the documents' pairs, in nearly equal shares."""
    world, mean = len(work), sum(work) / len(work)
    needed = sum(length * (length + 1) // 2 for length in job.docs)
    summary = f"work per rank is {', '.join(map(str, work))}"
    fault = None
    if sum(work) != needed:
        fault = f"the ranks' masks hold {sum(work)} pairs, but the documents have {needed}"
    # A few tokens cannot always be dealt more evenly than `2 * world` pairs.
    elif max(work) > max(MAX_IMBALANCE * mean, mean + 2 * world):
        fault = f"rank {work.index(max(work))} does {max(work) / mean:.2f}x the mean: {summary}"
        if job.balancer == "torch-per-document" and torch_layout_warning():
            fault += "; this torch lays tokens out by document instead of by rank"
    return judged("balance", [fault], summary)
