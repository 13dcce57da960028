"""`validate moe`: runs the ranks, and judges what they found."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.errors import InputError
from gemmtune.core.scaling import MX_BLOCK, Scaling
from gemmtune.validate.compare import Deviation, compared
from gemmtune.validate.moe import shapes
from gemmtune.validate.moe.audit import KernelUse
from gemmtune.validate.moe.routing import ROUTINGS
from gemmtune.validate.moe.run import RankJob, RankResult, Step, run
from gemmtune.validate.ranks.launch import RankError, run_ranks
from gemmtune.validate.ranks.placement import Placement, place
from gemmtune.validate.report import Check, Report, finished, judged, unfinished
from gemmtune.validate.specs import MoeSpec, check_model, default_backend
from gemmtune.workloads.models import Model

REGIONS = ("traced", "op")
CHECKS = (
    *("kernels", "winners", "routing", "outputs", "gradients", "empty experts", "idle rank"),
    *("one graph", "unbacked sizes", "size check", "local_map traced", "local_map op"),
)


@dataclass(frozen=True, kw_only=True)
class MoeReport(Report):
    """The `Report` that `validate_moe` returns.

    Attributes:
        model: The layer that was trained.
        tokens: The tokens on each rank.
        rows_per_rank: For each step, the rows that each rank's experts received.
        kernels: Each candidate that ran on any rank, with its `problem`, its number of `calls`,
            whether it was a `winner`, and its `fault` if it was wrong.
        scaling: How the routed experts' weights were scaled, if they were quantised.

    Example:
        >>> from gemmtune.validate import MoeSpec, validate_moe
        >>> report = validate_moe(MoeSpec(world=1, steps=1, local_map="traced", device="cpu"))
        >>> report.rows_per_rank, [use.candidate for use in report.kernels if use.fault]
        (((64,),), [])
    """

    model: Model
    tokens: int
    rows_per_rank: tuple[tuple[int, ...], ...]
    kernels: tuple[KernelUse, ...]
    scaling: Scaling | None = None


def validate_moe(spec: MoeSpec) -> MoeReport:
    """Train a compiled, expert-parallel layer on local ranks, and check each step against fp32.

    Args:
        spec: The layer, the number of steps, and where to run.

    Returns:
        The report. A wrong result, or a rank that dies or hangs, is a failed check in it.

    Raises:
        InputError: Before any rank starts, if the device is missing or too small, or the experts
            do not divide over the ranks.

    Example:
        >>> from gemmtune.validate import MoeSpec, validate_moe
        >>> report = validate_moe(MoeSpec(world=1, steps=1, local_map="traced", device="cpu"))
        >>> report.ok, report.check("gradients").status
        (True, 'passed')
    """
    started = time.monotonic()
    placement = place(spec.world, spec.device)
    job = job_of(spec, placement)
    try:
        results = run_ranks(run, job, placement, spec.timeout_s)
    except RankError as error:
        results, checks = [], unfinished(str(error), CHECKS)
    else:
        checks = (finished(spec.world), *judge(job, results))
    first = [next(iter(result.trainings.values())).steps for result in results if result.trainings]
    return MoeReport(
        workload="moe",
        world=spec.world,
        transport=placement.transport,
        device=placement.device_name,
        backend=job.backend,
        torch=str(torch.__version__),
        seconds=round(time.monotonic() - started, 1),
        checks=checks,
        model=job.model,
        tokens=job.tokens,
        rows_per_rank=tuple(tuple(sum(s.rows) for s in step) for step in zip(*first, strict=True)),
        kernels=_kernels(results),
        scaling=job.scaling,
    )


def job_of(spec: MoeSpec, placement: Placement) -> RankJob:
    """Fill in the spec's defaults for this placement, and check that the result can run."""
    model = spec.model or shapes.default_model(spec.world, placement.on_gpu)
    model = dataclasses.replace(model, hidden=model.expert_hidden or model.hidden, expert_hidden=0)
    check_model(model, spec.world)
    if spec.scaling and spec.scaling.packed:
        _check_packed(model, spec.scaling)
    tokens = spec.tokens or (shapes.GPU_TOKENS if placement.on_gpu else shapes.CPU_TOKENS)
    _check_memory(model, tokens, placement, spec.scaling is not None)
    regions = REGIONS if spec.local_map == "both" else (spec.local_map,)
    backend = spec.backend or default_backend(placement.on_gpu)
    return RankJob(model, tokens, spec.steps, backend, regions, spec.scaling)


def _check_packed(model: Model, scaling: Scaling) -> None:
    if scaling.depth != MX_BLOCK or model.hidden % MX_BLOCK or model.intermediate % MX_BLOCK:
        raise InputError(
            f"the experts are {model.hidden} by {model.intermediate}, scaled by "
            f"{scaling.describe()}: MXFP4 needs 1x32/mxfp4, and multiples of {MX_BLOCK}"
        )


def _check_memory(model: Model, tokens: int, placement: Placement, in_fp8: bool) -> None:
    """Raise `InputError` if the device cannot hold even the weights, gradients and tokens."""
    world = placement.world
    count = sum(map(math.prod, shapes.weight_shapes(model).values()))
    # FP8 weights have no gradients.
    weights = count * (1 + 1 / world if in_fp8 else ITEM_BYTES[model.dtype] * (1 + 2 / world))
    activations = 4 * model.hidden * tokens * (5 * world + 2 * model.top_k)
    needed = (weights + activations) * placement.devices.count(placement.devices[0])
    if placement.on_gpu:
        memory = torch.cuda.get_device_properties(placement.devices[0]).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise InputError(
            f"{model.name} needs at least {needed / 2**30:.0f} GiB on {placement.devices[0]}, "
            f"which has {memory / 2**30:.0f} GiB: use fewer tokens or ranks, or a smaller model"
        )


def judge(job: RankJob, results: Sequence[RankResult]) -> Iterator[Check]:
    """Turn the ranks' results into the checks that `CHECKS` names."""
    regions = list(results[0].trainings)
    if not regions:
        yield from (Check(name, "skipped", "this torch has no local_map op") for name in CHECKS)
        return
    # In order of time, since one wrong step spoils the weights of all later ones.
    steps = [
        result.trainings[region].steps[index]
        for region in regions
        for index in range(job.steps)
        for result in results
    ]
    yield from _kernel_checks(results, frozen=job.scaling is not None)
    misrouted = (it.locate(it.routing) for it in steps)
    yield judged("routing", misrouted, "each token went to its best experts")
    outputs = [Deviation(it.outputs.error, it.locate(it.outputs.fault)) for it in steps]
    gradients = [Deviation(it.gradients.error, it.locate(it.gradients.fault)) for it in steps]
    yield compared("outputs", outputs)
    yield compared("gradients", gradients)
    yield _edge("empty experts", job, steps, lambda rows: any(rows) and not all(rows))
    yield _edge("idle rank", job, steps, lambda rows: not any(rows))
    yield from _compiler_checks(job, results, steps)


def _kernels(results: Sequence[RankResult]) -> tuple[KernelUse, ...]:
    """Merge the ranks' kernel uses, adding up their calls."""
    merged: dict[object, KernelUse] = {}
    for use in (use for result in results for use in result.kernels):
        key = (use.problem, use.candidate, use.winner, use.passed_over)
        if old := merged.get(key):
            use = dataclasses.replace(
                use, calls=old.calls + use.calls, fault=old.fault or use.fault
            )
        merged[key] = use
    return tuple(merged.values())


def _kernel_checks(results: Sequence[RankResult], frozen: bool = False) -> Iterator[Check]:
    """Check that every launch was right, and that every stored winner was used.

    Experts that are `frozen` have no weight gradient.
    """

    def problem(use: KernelUse) -> str:
        return use.problem.site.describe(use.problem.bucket)

    uses = _kernels(results)
    calls, tuned = sum(use.calls for use in uses), sum(use.calls for use in uses if use.winner)
    faults = [
        f"the {'winner' if use.winner else 'default'} {use.candidate.describe()} is wrong on "
        f"{problem(use)}: {use.fault}"
        for use in uses
        if use.fault
    ]
    needed = [("ragged_m", "grouped GEMM"), ("ragged_k", "experts' weight gradient")]
    for form, name in needed[:1] if frozen else needed:
        if not any(use.problem.site.form == form for use in uses):
            faults.append(f"no {name} ran on gemmtune's kernels: is GEMMTUNE_DISABLE set?")
    yield judged("kernels", faults, f"each of {calls} launches matches its fp32 product")
    unused = [result.lookup_fault for result in results if result.lookup_fault]
    unused += [
        f"{problem(use)} has the winner {use.passed_over.describe()}, but "
        + ("another bucket's ran" if use.winner else "the default ran")
        for use in uses
        if use.passed_over
    ]
    if tuned or unused:
        yield judged("winners", unused, f"{tuned} of {calls} launches ran a tuned kernel")
    else:
        yield Check("winners", "skipped", "none was found for this layer, so default kernels ran")


def _edge(
    name: str, job: RankJob, steps: Sequence[Step], is_edge: Callable[[tuple[int, ...]], bool]
) -> Check:
    """Check the steps whose rows for each expert meet `is_edge`, or skip if there are none."""
    cases = [it for it in steps if is_edge(it.rows)]
    if cases:
        faults = (it.locate(it.outputs.fault or it.gradients.fault) for it in cases)
        return judged(name, faults, f"right in all {len(cases)} cases")
    if job.steps < len(ROUTINGS):
        return Check(name, "skipped", f"did not occur: run at least {len(ROUTINGS)} steps")
    return Check(name, "skipped", "cannot occur with these numbers of experts and ranks")


def _compiler_checks(
    job: RankJob, results: Sequence[RankResult], steps: Sequence[Step]
) -> Iterator[Check]:
    """Check the compiled graph: its recompiles, unbacked sizes, size check and `local_map` op."""
    trainings = [item for result in results for item in result.trainings.items()]
    recompiles = (it.locate("the layer was compiled again") for it in steps if it.graphs > 1)
    yield judged("one graph", recompiles, f"no graph break, and no recompile in {job.steps} steps")

    graphs = [training.graph for _, training in trainings]
    faults = [f"{', '.join(graph.leaked)} left the region" for graph in graphs if graph.leaked]
    faults += ["the graph has no unbacked size" for graph in graphs if not graph.symbols]
    yield judged("unbacked sizes", faults, f"all {graphs[0].symbols} stay inside the region")

    silent = [
        f"a violated torch._check raised nothing (local_map {region})"
        for region, training in trainings
        if training.violation is None
    ]
    yield judged("size check", silent, f"a violation raises: {trainings[0][1].violation}")

    for region in REGIONS:
        name, training = f"local_map {region}", results[0].trainings.get(region)
        if training is None:
            reason = "this torch has no such op" if region in job.regions else "not asked for"
            yield Check(name, "skipped", reason)
        else:
            found = f"the graph has {'a' if training.graph.has_op else 'no'} local_map op"
            yield judged(name, [found] if training.graph.has_op != (region == "op") else [], found)
