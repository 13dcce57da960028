"""The GEMMs of a model's layers, as one rank runs them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gemmtune.core.dtypes import QUANTISED, InputDtype
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Form, Load, Problem, Site, Task
from gemmtune.core.scaling import MX_BLOCK, Scaling
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.loads import rank_load, recorded_mix
from gemmtune.workloads.models import Model
from gemmtune.workloads.options import DEFAULT_TOKENS, PlanOptions
from gemmtune.workloads.quantisation import LEAST_DEPTH
from gemmtune.workloads.sharding import Operand, check_sharding
from gemmtune.workloads.sites import contiguous_site, gradient_sites, quantised_site
from gemmtune.workloads.transformer import weights_of
from gemmtune.workloads.weights import Experts, Linear, Projections, Weights


def model_tasks(model: Model | Weights, options: PlanOptions) -> Iterator[Task]:
    """One task for each token count, weight and pass, and for what the fused layer adds."""
    weights = weights_of(model) if isinstance(model, Model) else model
    if not weights.experts and (options.ep > 1 or options.loads):
        raise InputError(f"{weights.name} has no experts: leave out --ep and --load")
    dtype = options.dtype or weights.dtype
    shards = {it: _expert_shard(weights.name, it, dtype, options) for it in weights.experts}
    linears = [it for group in weights.dense for it in _linears(weights.name, group, options)]

    def tasks(sites: dict[str, Site], loads: tuple[Load, ...], tokens: int) -> Iterator[Task]:
        for name, site in sites.items():
            label = f"{weights.name} {name}, {tokens} token{'s' * (tokens > 1)}"
            yield Task(Problem.at(site, loads[0].rows), loads, label)

    for tokens in options.tokens or DEFAULT_TOKENS:
        routed = [(shard, _routed_loads(it, tokens, options)) for it, shard in shards.items()]
        for shard, loads in routed:
            for linear in _plain_weights(shard):
                sites = _sites(linear, dtype, options.backward, shard.count)
                yield from tasks(sites, loads, tokens)
        for linear in linears:
            yield from tasks(_sites(linear, dtype, options.backward), (Load(tokens),), tokens)
        for shard, loads in routed if dtype not in QUANTISED else ():
            for gather in shard.gathers[options.ep > 1]:
                yield from tasks(_fused_sites(shard, gather, dtype, options), loads, tokens)


def _sites(linear: Linear, dtype: InputDtype, backward: bool, groups: int = 0) -> dict[str, Site]:
    """The weight's GEMMs by name. With `groups`, each of that many experts has one."""
    form: Form = "ragged_m" if groups else "dense"
    site = contiguous_site(form, dtype, 1, linear.n, linear.k, groups or 1)
    if linear.transposed:
        site = contiguous_site(form, dtype, 1, linear.n, linear.k, groups or 1, b_major="n")
    sites = {"forward": quantised_site(site, linear.scaling) if linear.scaling else site}
    if backward:
        sites |= gradient_sites(replace(site, b_scaling=sites["forward"].b_scaling), 1)
    return {f"{linear.name} {step}": site for step, site in sites.items()}


def _plain_weights(experts: Experts) -> Iterator[Linear]:
    """The weights that stock experts multiply by `grouped_mm`, which takes no block scales."""
    if experts.scaling is None:
        hidden, width, prefix = experts.hidden, experts.width, experts.prefix
        name, n = ("gate_up", 2 * width) if experts.gated else ("up", width)
        yield Linear(prefix + name, n, hidden, transposed=experts.transposed)
        yield Linear(f"{prefix}down", hidden, width, transposed=experts.transposed)


def _fused_sites(
    experts: Experts, gather: int, dtype: InputDtype, options: PlanOptions
) -> dict[str, Site]:
    model = Model("", experts.hidden, experts.width, experts.count, gather, style=experts.style)
    sites = layer_sites(
        model, dtype, backward=options.backward, grouped=not gather, scaling=experts.scaling
    )
    return {f"{experts.prefix}moe {name}": site for name, site in sites.items()}


def _expert_shard(model: str, experts: Experts, dtype: InputDtype, options: PlanOptions) -> Experts:
    """One rank's experts, and its part of their width."""
    count = _share(experts.count, options.ep, "--ep", f"{model}'s expert count")
    width = _share(experts.width, options.tp, "--tp", f"{model}'s intermediate size")
    if options.tp == 1:
        return replace(experts, count=count)
    if experts.scaling and experts.scaling.packed:  # a shard is padded to whole blocks
        return replace(experts, count=count, width=-(-width // MX_BLOCK) * MX_BLOCK)
    # The width is the one stride that tensor parallelism changes.
    rows = Operand((1, experts.width), ("replicate", 1))
    weights = Operand((experts.count, experts.width, experts.hidden), (0, 1), transposed=True)
    if fault := check_sharding(rows, weights, dtype, (options.ep, options.tp)).fault:
        raise InputError(
            f"--tp {options.tp} cuts {model}'s experts to a width of {width}, "
            f"so {fault}: use a smaller --tp and a larger --ep"
        )
    scaling = _shard_scaling(experts.scaling, width, options.tp, f"{model}'s experts")
    return replace(experts, count=count, width=width, scaling=scaling)


def _shard_scaling(scaling: Scaling | None, size: int, tp: int, what: str) -> Scaling | None:
    """The blocks of a shard of this size. Where it would cut one, they all shrink until none is."""
    if scaling is None or scaling.depth == WHOLE:
        return scaling
    largest = max(scaling.outer, scaling.depth)
    block = math.gcd(largest, size)
    if block < min(largest, LEAST_DEPTH):
        raise InputError(
            f"--tp {tp} cuts {what} to a width of {size}, which no block of {LEAST_DEPTH} or more "
            "divides: use a smaller --tp"
        )
    return replace(scaling, outer=min(scaling.outer, block), depth=min(scaling.depth, block))


def _routed_loads(experts: Experts, tokens: int, options: PlanOptions) -> tuple[Load, ...]:
    """The loads of one rank's experts: the recorded ones, or else a simulated one."""
    top_k = experts.top_k
    if (rows := tokens * top_k) > MAX_SIZE:
        raise InputError(f"{tokens} tokens make {rows} rows: use at most {MAX_SIZE // top_k}")
    if options.loads:
        return recorded_mix(options.loads, experts.count, rows, options.ep)
    return (rank_load(tokens * options.ep, experts.count, top_k, options.ep, rows),)


def _linears(model: str, group: Projections, options: PlanOptions) -> list[Linear]:
    """One rank's shards of the projections: as one matrix, apart, or both."""
    parts = [_shard(model, part, options.tp) for part in group.parts]
    if len(parts) < 2 or len({(part.k, part.transposed, part.scaling) for part in parts}) > 1:
        return parts
    fused = replace(parts[0], name=group.name, n=sum(part.n for part in parts))
    wanted = options.projections or ("fused" if group.fused else "separate")
    return {"fused": [fused], "separate": parts, "both": [fused, *parts]}[wanted]


def _shard(model: str, linear: Linear, tp: int) -> Linear:
    if linear.split is None or tp == 1:
        return linear
    size, what = getattr(linear, linear.split), f"{model}'s {linear.name}"
    if linear.copied and linear.heads and tp % linear.heads == 0:
        size //= linear.heads
    elif linear.heads:
        size = size // linear.heads * _share(linear.heads, tp, "--tp", f"the heads of {what}")
    else:
        size = _share(size, tp, "--tp", f"the width of {what}")
    n, k = (size, linear.k) if linear.split == "n" else (linear.n, size)
    scaling = _shard_scaling(linear.scaling, size, tp, what)
    return Linear(linear.name, n, k, transposed=linear.transposed, scaling=scaling)


def _share(size: int, ranks: int, option: str, what: str) -> int:
    """One rank's part of `size`, which must divide evenly."""
    if size % ranks:
        raise InputError(f"{option} {ranks} does not divide {what}, {size}: use a divisor of it")
    return size // ranks
