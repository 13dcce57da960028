"""The call path: from plain tensors to a launch.

Checks, the site and the choice of kernel all follow from a call's metadata, so they are done once
for it, and a later call costs one key and one dictionary lookup. Where the rows are the outer axis
of a 2-D `a`, the key holds only their bucket, and leaves out the captured tensors' sizes that
follow them, as `kernels/epilogue/rows.py` says. Nothing in such a plan may depend on the count.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.buckets import bucket_of
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import Form, Site
from gemmtune.core.tally import Gemm
from gemmtune.core.target import LIBRARY
from gemmtune.kernels.contract import Allocate, Launch, Operands, Routing
from gemmtune.kernels.cuda import on_gpu
from gemmtune.kernels.epilogue.evaluate import Offsets, copied, evaluate
from gemmtune.kernels.epilogue.rows import fit_any_rows, sizes_key
from gemmtune.kernels.launch_args import CachedLaunch
from gemmtune.kernels.launch_list import NotListableError, listing
from gemmtune.kernels.layout import DTYPE_NAMES, DTYPES, layout_of, output_layout, product_dtype
from gemmtune.kernels.tl.finish import TailFill, fills_tail
from gemmtune.kernels.tl.launch import clear_tail
from gemmtune.runtime import replays, tally, winners
from gemmtune.runtime.checks import check_graph_captures, check_offset_values, checked_form
from gemmtune.runtime.devices import device_spec, loading_on, runs_triton
from gemmtune.runtime.factors import COMPOUND, Factor, Single, factors_of, result_dtype, tensors_of
from gemmtune.runtime.sampling import Meter
from gemmtune.runtime.scaled import Scaled, parts
from gemmtune.runtime.sites import graph_of, site_of, tidy_strides
from gemmtune.torch_compat import any_is_lazy, current_device, in_memory

MAX_PLANS = 16_384
TAIL_UNREAD = None  # for `zero_tail`: nothing reads past the last offset

# From a tuple of every field, at a third of the cost of a named tuple's own constructor.
new_operands: Callable[[tuple[Any, ...]], Operands] = functools.partial(tuple.__new__, Operands)
_allocate = torch.empty_strided
_allocate_through_torch = functools.partial(torch.empty_strided)  # a launch takes no short cut


class SiteFacts(NamedTuple):
    """The fields of a call's `Site` that its tensors do not show."""

    ep_size: int = 1
    padded: bool = False
    fast_accum: bool = False


@dataclass(frozen=True, slots=True)
class LaunchPlan:
    """How to launch every call that has the same metadata."""

    launch: Launch
    gpu: int | None = None  # the device that must be current
    meter: Meter | None = None
    slot: replays.Slot | None = None
    whole_bucket: bool = False  # it serves every first size of `a` in one bucket
    counted: tally.Counted | None = None  # for the job's report


def run(
    a: Single,
    b: Factor,
    offs: Tensor | None,
    epilogue: str = "",
    captures: Sequence[Tensor] = (),
    scalars: Sequence[float] = (),
    family: str | None = None,
    zero_tail: bool | None = False,
    routing: Routing | None = None,
    settled: bool = False,
    facts: SiteFacts | None = None,
) -> list[Tensor]:
    """Run a product and return its epilogue's outputs, unseen by autograd.

    `epilogue` is a graph's JSON, or "" for none. Past the last offset, the outputs are zero if
    `zero_tail` is true, unwritten with `TAIL_UNREAD`, and otherwise what the epilogue defines.

    With `routing`, the operand that it names holds tokens, and no size is 0. `settled` is as in
    `Operands`.
    """
    if type(a) is Scaled or type(b) in COMPOUND or any_is_lazy((a, b, offs, *captures)):  # type: ignore[arg-type]
        tensors = [*parts(a), *tensors_of(b), offs, *captures]
        if any_is_lazy(tensors):
            tensors = [*map(in_memory, tensors)]
        a_values, a_scale, b_values, b_scale, second, second_scale, offs, *rest = tensors
        fields: tuple[Any, ...] = (a_values, b_values, offs, rest, scalars, routing)
        fields += (a_scale, b_scale, second, second_scale, settled)
    else:
        fields = (a, b, offs, captures, scalars, routing, None, None, None, None, settled)
    operands = new_operands(fields)
    plan = plan_for(operands, epilogue, family, zero_tail, facts)
    if plan.gpu is not None and plan.gpu != current_device():
        with on_gpu(plan.gpu):
            return launched(plan, operands)
    return launched(plan, operands)


def launched(plan: LaunchPlan, operands: Operands) -> list[Tensor]:
    """Launch on the current device, count the call, and return the outputs."""
    if (dry_run := listing.get()) is not None:
        dry_run.plans.append(plan)
        return plan.launch(operands, _allocate_through_torch)
    outs = plan.launch(operands, _allocate)
    if plan.counted is not None:
        tally.count(plan.counted)
    if replays.under_way and plan.slot:
        rows = winners.rows_of(plan.slot.site, operands.a, operands.b)
        if winners.captured(plan.slot, plan.meter, rows, operands.offs):
            return outs
    if (meter := plan.meter) is not None:
        meter.calls += 1
        if meter.calls >= meter.due:
            winners.sample(meter, operands.a, operands.b, operands.offs)
    return outs


def plan_for(
    operands: Operands,
    epilogue: str,
    family: str | None,
    zero_tail: bool | None = False,
    facts: SiteFacts | None = None,
) -> LaunchPlan:
    """The plan for a call, which is made and checked the first time that its metadata is seen."""
    a, b, offs, captures, _, routing, a_scale, b_scale, second, _, settled = operands
    try:
        a_shape, a_strides, b_shape = a.shape, a.stride(), b.shape
        sizes: tuple[Any, ...]
        if len(a_shape) != 2:
            rows, axis, sizes = 0, "", (a_shape, b_shape)
        elif a_strides[1] == 1:
            rows, k = a_shape
            axis, sizes = "m", (rows and bucket_of(rows), k, b_shape)
        else:
            rows, (m, k) = 0, a_shape  # no captured tensor has a size that follows K
            axis, sizes = "k", (m, k and bucket_of(k), b_shape[:1] == (k,), b_shape[1:])
        # fmt: off
        key: tuple[Any, ...] = (
            sizes, a_strides, a.dtype, a.device, a.data_ptr() & 15,
            b.stride(), b.dtype, b.device, b.data_ptr() & 15,
            epilogue, family, zero_tail, settled, facts,
        )
        # fmt: on
        if offs is not None:
            key += (offs.shape, offs.stride(), offs.dtype, offs.device)
        height = rows  # of the product
        if routing is not None:
            tokens, top_k = routing.places.shape
            key += (top_k, bucket_of(tokens * top_k), routing.operand, routing.shared is None)
            height *= top_k
        for c in captures:
            key += (sizes_key(c.shape, height), c.stride(), c.dtype, c.device, c.data_ptr() & 15)
        if a_scale is not None:
            shape = sizes_key(a_scale.shape, rows)
            key += ("a_scale", shape, a_scale.stride(), a_scale.dtype, a_scale.device)
        if b_scale is not None:
            key += ("b_scale", b_scale.shape, b_scale.stride(), b_scale.dtype, b_scale.device)
        if second is not None:  # the layer has checked that it is laid out like the first
            key += ("pair", second.data_ptr() & 15)
    except RuntimeError:
        cause = "a tensor is sparse or nested, or has no memory of its own"
        raise UnsupportedError(f"{cause}: pass plain strided tensors") from None
    known = winners.plans.launches
    plan: LaunchPlan | None = known.get(key) or known.get((key, a_shape, b_shape))
    if plan is None:
        if listing.get() is not None:
            raise NotListableError("the plans have been dropped")
        if len(known) >= MAX_PLANS:
            known.clear()
        plan, row_axis = _plan(operands, epilogue, family, zero_tail, facts)
        whole_bucket = row_axis == axis == "m" and fit_any_rows(captures, height)
        whole_bucket &= a_scale is None or fit_any_rows([a_scale], rows)
        any_depth = row_axis == axis == "k" and a_scale is None and b_scale is None
        plan = replace(plan, whole_bucket=whole_bucket)
        known[key if whole_bucket or any_depth else (key, a_shape, b_shape)] = plan
    return plan


def checked_call(
    a: Single,
    b: Factor,
    offs: Tensor | None,
    epilogue: str,
    captures: Sequence[Tensor],
    routing: Routing | None = None,
) -> tuple[Form, int]:
    """Check the operands and the captured tensors. Return the form and the number of groups."""
    height = a.shape[-2]
    if routing is not None and len(b.shape) == 2:
        a, b = parts(a)[0][:, :1], tensors_of(b)[0][:1]  # only one has a K of tokens
    elif routing is not None:
        height = routing.sources.shape[0]
    form, groups = checked_form(a, b, offs)
    if epilogue or captures:
        wanted = [DTYPES[c.dtype] for c in graph_of(epilogue).captures]
        if wanted != [capture.dtype for capture in captures]:
            raise InputError(f"the epilogue reads tensors of {wanted}: pass exactly those")
        shape, _ = output_layout(form, groups, height, b.shape[-1], 1)
        check_graph_captures(graph_of(epilogue), captures, shape, groups, a.device)
    return form, groups


def graph_for(epilogue: str, dtype: torch.dtype) -> Epilogue:
    return graph_of(epilogue) if epilogue else Epilogue.identity(DTYPE_NAMES[product_dtype(dtype)])


def empty_outputs(form: Form, groups: int, a: Single, b: Factor, graph: Epilogue) -> list[Tensor]:
    like, m, n = parts(a)[0], a.shape[-2], b.shape[-1]
    return [
        like.new_empty_strided(*layout_of(graph, out, form, groups, m, n), dtype=DTYPES[out.dtype])
        for out in graph.outputs
    ]


def _plan(
    operands: Operands,
    epilogue: str,
    family: str | None,
    zero_tail: bool | None,
    facts: SiteFacts | None,
) -> tuple[LaunchPlan, str | None]:
    """Check a call and plan it. Also return the site's row axis, if there is a product."""
    a, b, offs, routing = operands.a, operands.b, operands.offs, operands.routing
    factors = factors_of(operands)
    form, groups = checked_call(*factors, offs, epilogue, operands.captures, routing)
    device = a.device
    if not (a.is_cuda or a.is_cpu or a.is_meta):
        raise UnsupportedError(f"a and b are on {device}: move them to a CUDA device or the CPU")
    if a.is_meta or groups == 0 or a.numel() == 0 or b.numel() == 0:
        graph = graph_for(epilogue, result_dtype(*factors))
        return LaunchPlan(_without_product(form, groups, graph)), None
    site, rows = site_of(form, groups, *factors, epilogue, operands.captures, routing)
    if facts is not None:
        site = replace(site, **facts._asdict())
    launch = winners.launch_for(site, rows, device, family)
    if _with_a_scale_for_each_row(operands, site) is operands:
        launch = _bound(launch, site, operands)
    else:
        launch = _with_repeated_scale(launch, site, operands)
    if offs is not None:
        if zero_tail and form != "ragged_k":
            launch = _with_zero_tail(launch, site, device)
        elif zero_tail is False and fills_tail(site):
            launch = _with_filled_tail(launch, site, rows, device, family)
        if a.is_cpu:
            launch = _with_checked_offsets(launch, site)
    index = device.index if a.is_cuda else None
    slot = replays.Slot(site, bucket_of(rows), device, family)
    meter, counted = winners.meter_for(site, rows, device), None
    if tally.is_on:
        candidate, tuned = winners.choice_for(site, rows, device, family)
        gemm = Gemm(site, rows, device_spec(device), candidate, tuned, family)
        counted = tally.counted_gemm(gemm, meter)
    return LaunchPlan(launch, index, meter, slot, counted=counted), site.row_axis


def _without_product(form: Form, groups: int, graph: Epilogue) -> Launch:
    """A launch for empty or meta operands, which applies the epilogue to a product of zeros."""

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, b = factors_of(operands)
        outs = empty_outputs(form, groups, a, b, graph)
        shape, _ = output_layout(form, groups, a.shape[-2], b.shape[-1], 1)
        zero = operands.a.new_zeros((), dtype=torch.float32).expand(shape)
        offsets = Offsets.of(form, operands.offs)
        with torch.no_grad():
            values = evaluate(graph, zero, operands.captures, operands.scalars, offsets)
            return [copied(out, value) for out, value in zip(outs, values, strict=True)]

    return launch


def _bound(inner: Launch, site: Site, first: Operands) -> Launch:
    """Specialise a launch to these operands' strides, tidying any that ATen would refuse."""
    a_strides = b_strides = None
    if first.offs is not None:
        a_strides = tidy_strides(first.a, site.a_major == "k")
        b_strides = tidy_strides(first.b, site.b_major == "n")
    if a_strides is None and b_strides is None:
        return inner.bound_to(first) if isinstance(inner, CachedLaunch) else inner

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, b, second = operands.a, operands.b, operands.b_second
        a = a.as_strided(a.shape, a_strides) if a_strides else a
        if b_strides:
            b = b.as_strided(b.shape, b_strides)
            second = None if second is None else second.as_strided(b.shape, b_strides)
        return inner(operands._replace(a=a, b=b, b_second=second), allocate)

    return launch


def _with_a_scale_for_each_row(operands: Operands, site: Site) -> Operands:
    """The operands, with one scale for all the rows viewed as one for each, if the site says so."""
    for name, scaling, outer in (("a", site.a_scaling, -2), ("b", site.b_scaling, -1)):
        if scaling is not None:
            shape, scale = getattr(operands, name).shape, getattr(operands, f"{name}_scale")
            sizes = list(scale.shape)
            for axis, block in ((outer, scaling.outer), (-3 - outer, scaling.depth)):
                sizes[axis] = shape[axis] if block == 1 else sizes[axis]
            if sizes != list(scale.shape):
                operands = operands._replace(**{f"{name}_scale": scale.expand(sizes)})
    return operands


def _with_repeated_scale(inner: Launch, site: Site, first: Operands) -> Launch:
    """`_bound`, for operands that have one scale for all the rows."""
    bound = _bound(inner, site, _with_a_scale_for_each_row(first, site))
    return lambda operands, allocate: bound(_with_a_scale_for_each_row(operands, site), allocate)


def _with_zero_tail(inner: Launch, site: Site, device: torch.device) -> Launch:
    """Wrap a launch so that its outputs are zero past the last offset."""
    spec = device_spec(device)

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        outs, offs = inner(operands, allocate), operands.offs
        assert offs is not None
        for out in outs:
            if spec.is_gpu:
                clear_tail(out, offs, site.form, spec)
            else:
                (out if site.form == "ragged_m" else out.mT)[int(offs[-1]) :] = 0
        return outs

    return launch


def _with_filled_tail(
    inner: Launch, site: Site, rows: int, device: torch.device, family: str | None
) -> Launch:
    """Wrap a launch so that past the last offset it writes the epilogue of a zero product."""
    chosen, _ = winners.choice_for(site, rows, device, family)
    if chosen.family == LIBRARY and not runs_triton(device, family):
        return inner  # the library has applied the epilogue to every row
    fill = _tail_fill(site, device)

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        outs = inner(operands, allocate)
        fill(outs, operands)
        return outs

    return launch


@functools.lru_cache(maxsize=1024)
def _tail_fill(site: Site, device: torch.device) -> TailFill:
    with loading_on(device):
        return TailFill(site, device_spec(device))


def _with_checked_offsets(inner: Launch, site: Site) -> Launch:
    """Wrap a launch so that it checks the offsets' values, which on a CPU costs no wait."""

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        assert operands.offs is not None
        rows = winners.rows_of(site, operands.a, operands.b)
        check_offset_values(operands.offs.tolist(), rows)
        return inner(operands, allocate)

    return launch
