"""The GEMMs of a model's layers, as one rank runs them."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Form, Load, Problem, Task
from gemmtune.workloads.loads import rank_load, recorded_mix
from gemmtune.workloads.models import Attention, Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.sites import contiguous_site, gradient_sites


@dataclass(frozen=True)
class _Linear:
    """A weight stored [N, K] or, if `routed`, one for each local expert."""

    name: str
    n: int
    k: int
    routed: bool = False


def model_tasks(model: Model, options: PlanOptions) -> Iterator[Task]:
    """One task for each token count, weight and pass."""
    local_experts = _local_experts(model, options)
    linears = list(_linears(model, options.tp))
    dtype = options.dtype or model.dtype
    for tokens in options.tokens:
        routed = _routed_loads(model, tokens, options) if model.experts else ()
        for linear in linears:
            form: Form = "ragged_m" if linear.routed else "dense"
            loads, groups = (routed, local_experts) if linear.routed else ((Load(tokens),), 1)
            rows = loads[0].rows
            sites = {"forward": contiguous_site(form, dtype, rows, linear.n, linear.k, groups)}
            if options.backward:
                sites |= gradient_sites(sites["forward"], rows)
            for step, site in sites.items():
                label = f"{model.name} {linear.name} {step}, {tokens} token{'s' * (tokens > 1)}"
                yield Task(Problem.at(site, rows), loads, label)


def _local_experts(model: Model, options: PlanOptions) -> int:
    if model.experts:
        return _share(model.experts, options.ep, "--ep", f"{model.name}'s expert count")
    if options.ep > 1 or options.loads:
        raise InputError(f"{model.name} has no experts: leave out --ep and --load")
    return 0


def _routed_loads(model: Model, tokens: int, options: PlanOptions) -> tuple[Load, ...]:
    rows = tokens * model.top_k
    if rows > MAX_SIZE:
        raise InputError(f"{tokens} tokens make {rows} rows: use at most {MAX_SIZE // model.top_k}")
    if options.loads:
        return recorded_mix(options.loads, model.experts, rows, options.ep)
    return (rank_load(tokens, model.experts, model.top_k, options.ep),)


def _linears(model: Model, tp: int) -> Iterator[_Linear]:
    for prefix, width, routed in (
        ("", model.intermediate, model.experts > 0),
        ("shared ", model.shared_intermediate, False),
        ("dense ", model.dense_intermediate, False),
    ):
        if width:
            local = _share(width, tp, "--tp", f"{model.name}'s {prefix}intermediate size")
            name, n = ("gate_up", 2 * local) if model.gated else ("up", local)
            yield _Linear(prefix + name, n, model.hidden, routed)
            yield _Linear(prefix + "down", model.hidden, local, routed)
    if model.attention:
        yield from _projections(model, model.attention, tp)


def _projections(model: Model, attention: Attention, tp: int) -> Iterator[_Linear]:
    heads = _share(attention.heads, tp, "--tp", f"{model.name}'s attention head count")
    # With more ranks than key-value heads, each rank holds a copy of one.
    kv_heads = 1
    if tp % attention.kv_heads:
        kv_heads = _share(attention.kv_heads, tp, "--tp", f"{model.name}'s key-value head count")
    yield _Linear("qkv", (heads + 2 * kv_heads) * attention.head_dim, model.hidden)
    yield _Linear("attention output", model.hidden, heads * attention.head_dim)


def _share(size: int, ranks: int, option: str, what: str) -> int:
    if size % ranks:
        raise InputError(f"{option} {ranks} does not divide {what}, {size}: use a divisor of it")
    return size // ranks
