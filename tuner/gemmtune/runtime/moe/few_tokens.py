"""The layer's forward pass for a few tokens, through `kernels/moe/gemv.py`.

Its two kernels have no configs. They stand in for the layer's two sites, which are still looked up
and loaded, so that no later call with more tokens waits for them.
"""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.results import Candidate
from gemmtune.core.settings import preferred_family
from gemmtune.core.tally import Gemm
from gemmtune.core.target import Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.cute.gemv.binary import GemvBuild
from gemmtune.kernels.cute.gemv.variant import MOST_TOKENS, Matrices
from gemmtune.kernels.launch_list import listing
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.kernels.moe.gemv import NAME, Gemv, Layer, Weights, variants
from gemmtune.kernels.moe.graphs import up_graph
from gemmtune.kernels.versions import why_no_cute
from gemmtune.runtime import async_compile, tally, winners
from gemmtune.runtime.ahead import on_meta
from gemmtune.runtime.devices import device_spec, loading_on
from gemmtune.runtime.moe.memory import as_rows, result_in
from gemmtune.runtime.moe.plan import LayerPlan, Options, activation_graph
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import Tensors, weights_by_name
from gemmtune.runtime.scaled import joined
from gemmtune.runtime.sites import scaling_of


class _StoodIn(NamedTuple):
    """What a repeated call needs of a site's `LaunchPlan`. There are no offsets to sample."""

    counted: tally.Counted
    meter: None = None


class _Prepared(NamedTuple):
    plan: LayerPlan  # so that no other takes its id
    gemv: Gemv | None
    sites: list[_StoodIn]


def run(plan: LayerPlan, t: Tensors, options: Options, out: Tensor | None) -> Tensor | None:
    """The result of a call that needs no gradient, or `None` if it is not for these kernels."""
    if t.expert_ids is None or t.expert_weights is None or t.x.shape[0] > MOST_TOKENS:
        return None
    rows, stacks = t.expert_ids.numel(), [Weights(*stack[1:]) for stack in weights_by_name(t)]
    known, key = winners.plans.gemvs, (id(plan), bucket_of(rows))
    _, gemv, sites = known.get(key) or known.setdefault(key, _prepare(plan, t, options, rows))
    if gemv is None or any(stack.values.data_ptr() & 15 for stack in stacks):
        return None
    routing = t.expert_ids.contiguous(), t.expert_weights.contiguous()
    biases = [None if bias is None else bias.contiguous() for bias in (t.gate_up_bias, t.down_bias)]
    out = result_in(out, t.x)
    gemv(as_rows(t.x), stacks, routing, biases, options.scalars, out)
    if (dry_run := listing.get()) is not None:
        dry_run.plans += sites
    else:
        for site in sites:
            tally.count(site.counted)
    return out


def _prepare(plan: LayerPlan, t: Tensors, options: Options, rows: int) -> _Prepared:
    device = t.x.device
    spec, stood_in = device_spec(device), list[_StoodIn]()
    if (layer := _layer_of(t, options, spec)) is None:
        return _Prepared(plan, None, stood_in)
    for site in sites_of(Tensors._make(v if v is None else on_meta(v) for v in t), options, False):
        winners.launch_for(site, rows, device, options.kernel)
        gemm = Gemm(site, rows, spec, Candidate(NAME, {}), family=options.kernel)
        stood_in += [_StoodIn(tally.counted_gemm(gemm, None))] if tally.is_on else []
    return _Prepared(plan, _loaded(layer, device), stood_in)


def builds_for(t: Tensors, options: Options, spec: Device) -> list[Build]:
    """The binaries that this layer would need for a few tokens."""
    layer = _layer_of(t, options, spec)
    return [GemvBuild(v) for v in variants(layer, spec)] if layer else []


def takes_bucket(t: Tensors, options: Options, spec: Device) -> bool:
    """Whether these kernels run every call with no gradient whose rows are in this one's bucket."""
    if (layer := _layer_of(t, options, spec)) is None:
        return False
    return bucket_of(len(t.x) * layer.top_k) < (MOST_TOKENS + 1) * layer.top_k


def _runs_on(spec: Device, family: str | None) -> bool:
    is_wanted = (family or preferred_family()) in (None, "cute")
    return is_wanted and spec.is_hopper and not why_no_cute()


def _layer_of(t: Tensors, options: Options, spec: Device) -> Layer | None:
    """The layer as the kernels see it, or `None` if they cannot run it or are not wanted."""
    ids, weights, stacks = t.expert_ids, t.expert_weights, weights_by_name(t)
    if ids is None or weights is None or not _runs_on(spec, options.kernel):
        return None
    if any(values.stride(2) != 1 for _, values, _ in stacks):
        return None
    dtype = DTYPE_NAMES[t.x.dtype]
    activation = activation_graph(options.activation, options.interleaved, t.x.dtype)
    layer = Layer(
        dtype,
        _matrices(*stacks[0][1:]),
        _matrices(*stacks[-1][1:]),
        len(t.w_down),
        ids.shape[1],
        ids.itemsize,
        DTYPE_NAMES[weights.dtype],
        up_graph(activation, dtype, t.gate_up_bias is not None, saving=False),
        paired=t.w_up is not None,
        down_biased=t.down_bias is not None,
        ep_size=options.ep_size,
    )
    return layer if layer.fits else None


def _matrices(values: Tensor, scale: Tensor | None) -> Matrices:
    def strides(x: Tensor) -> tuple[int, int, int]:
        first, second, third = (x.stride(axis) * (x.shape[axis] > 1) for axis in range(3))
        return first, second, third

    sizes = values.shape[1], joined(values, scale).shape[2], strides(values)[:2]
    if scale is None:
        return Matrices(*sizes)
    return Matrices(*sizes, scaling_of(values, scale, -2), strides(scale))


@functools.cache
def _loaded(layer: Layer, device: torch.device) -> Gemv | None:
    """The layer's kernels, or `None` if they fail, in which case the grouped GEMMs will do."""
    spec = device_spec(device)
    try:
        builds = map(GemvBuild, variants(layer, spec))
        for error in async_compile.wait_for(builds, "the expert layer at a few tokens").values():
            raise error
        with loading_on(device):
            return Gemv(layer, spec)
    except GemmtuneError as error:
        logging.getLogger("gemmtune").warning(
            "gemmtune: a few tokens run the expert layer's usual kernels: %s", first_line(error)
        )
        return None
