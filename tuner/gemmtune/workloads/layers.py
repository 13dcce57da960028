"""The GEMMs of a model's layers, as one rank runs them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gemmtune.core.dtypes import QUANTISED, InputDtype
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Form, Load, Problem, Task
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.loads import rank_load, recorded_mix
from gemmtune.workloads.models import Attention, LatentAttention, Model
from gemmtune.workloads.options import DEFAULT_TOKENS, PlanOptions
from gemmtune.workloads.sharding import Operand, check_sharding
from gemmtune.workloads.sites import contiguous_site, gradient_sites


@dataclass(frozen=True)
class _Linear:
    """A weight stored [N, K]. If it is `routed`, each local expert has one."""

    name: str
    n: int
    k: int
    routed: bool = False


def model_tasks(model: Model, options: PlanOptions) -> Iterator[Task]:
    """One task for each token count, weight and pass, and for what the fused layer adds."""
    local_experts = _local_experts(model, options)
    linears = list(_linears(model, options.tp))
    dtype = options.dtype or model.dtype
    if model.experts and options.tp > 1:
        _check_shards(model, dtype, options)

    def label(name: str, tokens: int) -> str:
        return f"{model.name} {name}, {tokens} token{'s' * (tokens > 1)}"

    for tokens in options.tokens or DEFAULT_TOKENS:
        routed = _routed_loads(model, tokens, options) if model.experts else ()
        for linear in linears:
            form: Form = "ragged_m" if linear.routed else "dense"
            loads, groups = (routed, local_experts) if linear.routed else ((Load(tokens),), 1)
            rows = loads[0].rows
            sites = {"forward": contiguous_site(form, dtype, rows, linear.n, linear.k, groups)}
            if options.backward:
                sites |= gradient_sites(sites["forward"], rows)
            for step, site in sites.items():
                yield Task(Problem.at(site, rows), loads, label(f"{linear.name} {step}", tokens))
        if routed and dtype not in QUANTISED:
            own = replace(
                model, experts=local_experts, intermediate=model.intermediate // options.tp
            )
            # Across ranks, an all-to-all has grouped the rows.
            fused = layer_sites(own, dtype, backward=options.backward, grouped=options.ep > 1)
            for name, site in fused.items():
                yield Task(Problem.at(site, routed[0].rows), routed, label(f"moe {name}", tokens))


def _local_experts(model: Model, options: PlanOptions) -> int:
    """How many experts one rank holds."""
    if model.experts:
        return _share(model.experts, options.ep, "--ep", f"{model.name}'s expert count")
    if options.ep > 1 or options.loads:
        raise InputError(f"{model.name} has no experts: leave out --ep and --load")
    return 0


def _check_shards(model: Model, dtype: InputDtype, options: PlanOptions) -> None:
    """Refuse a `--tp` that leaves the experts' width, the one stride it changes, unaligned."""
    width, hidden = model.intermediate, model.expert_hidden or model.hidden
    rows = Operand((1, width), ("replicate", 1))
    weights = Operand((model.experts, width, hidden), (0, 1), transposed=True)
    if fault := check_sharding(rows, weights, dtype, (options.ep, options.tp)).fault:
        raise InputError(
            f"--tp {options.tp} cuts {model.name}'s experts to a width of {width // options.tp}, "
            f"so {fault}: use a smaller --tp and a larger --ep"
        )


def _routed_loads(model: Model, tokens: int, options: PlanOptions) -> tuple[Load, ...]:
    """The loads of one rank's experts: the recorded ones, or else a simulated one."""
    rows = tokens * model.top_k
    if rows > MAX_SIZE:
        raise InputError(f"{tokens} tokens make {rows} rows: use at most {MAX_SIZE // model.top_k}")
    if options.loads:
        return recorded_mix(options.loads, model.experts, rows, options.ep)
    return (rank_load(tokens, model.experts, model.top_k, options.ep),)


def _linears(model: Model, tp: int) -> Iterator[_Linear]:
    """The weights of a layer's MLPs and attention, as one of `tp` ranks holds them."""
    for prefix, width, routed in (
        ("", model.intermediate, model.experts > 0),
        ("shared ", model.shared_intermediate, False),
        ("dense ", model.dense_intermediate, False),
    ):
        if width:
            local = _share(width, tp, "--tp", f"{model.name}'s {prefix}intermediate size")
            name, n = ("gate_up", 2 * local) if model.gated else ("up", local)
            hidden = model.expert_hidden if routed and model.expert_hidden else model.hidden
            yield _Linear(prefix + name, n, hidden, routed)
            yield _Linear(prefix + "down", hidden, local, routed)
    if model.expert_hidden:
        yield _Linear("to experts", model.expert_hidden, model.hidden)
        yield _Linear("from experts", model.hidden, model.expert_hidden)
    if attention := model.attention:
        heads = _share(attention.heads, tp, "--tp", f"{model.name}'s attention head count")
        if isinstance(attention, Attention):
            yield _qkv(model, attention, heads, tp)
        else:
            yield from _latent_projections(model.hidden, attention, heads)
        yield _Linear("attention output", model.hidden, heads * attention.value_dim)


def _qkv(model: Model, attention: Attention, heads: int, tp: int) -> _Linear:
    """The joined query, key and value projection of a rank that has `heads` query heads."""
    # With more ranks than key-value heads, each rank holds a copy of one.
    kv_heads = 1
    if tp % attention.kv_heads:
        kv_heads = _share(attention.kv_heads, tp, "--tp", f"{model.name}'s key-value head count")
    queries = heads * attention.head_dim * (2 if attention.gated else 1)
    n = queries + kv_heads * (attention.head_dim + attention.value_dim)
    return _Linear("qkv", n, model.hidden)


def _latent_projections(hidden: int, attention: LatentAttention, heads: int) -> Iterator[_Linear]:
    """The weights of latent attention. A rank computes whole latents, and only its own heads."""
    queries = heads * (attention.plain_dim + attention.rotary_dim)
    if attention.q_rank:
        yield _Linear("q_a", attention.q_rank, hidden)
        yield _Linear("q_b", queries, attention.q_rank)
    else:
        yield _Linear("q", queries, hidden)
    yield _Linear("kv_a", attention.kv_rank + attention.rotary_dim, hidden)
    yield _Linear("kv_b", heads * (attention.plain_dim + attention.value_dim), attention.kv_rank)


def _share(size: int, ranks: int, option: str, what: str) -> int:
    """One rank's part of `size`, which must divide evenly."""
    if size % ranks:
        raise InputError(f"{option} {ranks} does not divide {what}, {size}: use a divisor of it")
    return size // ranks
