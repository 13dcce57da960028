"""The tasks of a model on a server: those that the plugin's function has on meta tensors."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gemmtune.core.epilogue import WHOLE, blocks_in
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import Problem, Site, Task, distinct_tasks
from gemmtune.core.target import H100
from gemmtune.integrations.serving.activation import NAMED, Activation
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.kernels.layout import DTYPES
from gemmtune.runtime.moe import few_tokens
from gemmtune.runtime.moe.custom_ops import read_arguments
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.workloads import engines, hf_config, weights
from gemmtune.workloads.configs import config_weights
from gemmtune.workloads.engines import Engine, Shard
from gemmtune.workloads.fields import shown
from gemmtune.workloads.models import BUILT_IN, GPT_OSS, Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.quantisation import read_quantisation
from gemmtune.workloads.transformer import as_published, weights_of

_empty = functools.partial(torch.empty, device="meta")


def served_tasks(
    document: Any, options: PlanOptions, engine: Engine, is_fused: bool | None = None
) -> list[Task]:
    """The tasks of a built-in model or a config, by default at the engine's own batch sizes.

    `is_fused` says whether the shared experts run among the routed ones, in place of the engine's
    default. Raises `InputError` if the engine would not start so, or the plugin would not run.
    """
    if options.backward or options.projections:
        raise InputError("a plugin runs only the experts: leave out --backward and --projections")
    model, found, config = _read(document, options)
    (experts,), dtype = found.experts, DTYPES[options.dtype or found.dtype]
    if experts.scaling and experts.scaling.packed:
        dtype = torch.bfloat16  # the only one that the engines run MXFP4 with
    if is_fused is None:
        architectures = hf_config.stated(config, "architectures")
        is_fused = engines.fuses_shared_experts(engine, architectures, experts, options.ep)
        is_fused &= _count_fusable(model, found) > 0
    elif is_fused and not _count_fusable(model, found):
        raise InputError(f"{model.name} has no shared experts of the routed ones' size and format")
    shared, activation = _count_fusable(model, found) * is_fused, _activation(model, config)

    def tasks(shard: Shard) -> Iterator[Task]:
        layer, choices = _on_meta(experts, shard, activation, dtype), experts.top_k + shared
        for tokens in options.tokens or engines.token_counts(engine, choices):
            loads = tuple(engines.shard_loads(experts, shard, tokens, options))
            sites = served_sites(layer._replace(ep_size=options.ep), dtype, tokens, choices)
            for name, site in zip(
                ("gate_up" if model.gated else "up", "down"), sites, strict=False
            ):
                label = f"{model.name} moe {name}, {tokens} token{'s' * (tokens > 1)}"
                yield Task(Problem.at(site, loads[0].rows), loads, label)

    shards = engines.shards_of(engine, experts, shared, options.tp, options.ep)
    if not (found_tasks := distinct_tasks(task for shard in shards for task in tasks(shard))):
        raise InputError(
            "so few tokens run kernels that have no configs, so there is nothing to tune: "
            f"give --tokens over {few_tokens.MOST_TOKENS}"
        )
    return found_tasks


def served_sites(experts: Experts, dtype: torch.dtype, tokens: int, choices: int) -> list[Site]:
    """The sites that `run_experts` has for a layer of meta tensors, unless GEMVs stand in."""
    x, ids = _empty(tokens, experts.w_down.shape[1], dtype=dtype), _empty(tokens, choices).int()
    with _SiteLister() as lister:
        run_experts(experts, x, ids, ids.float())
    return lister.sites


class _SiteLister(TorchFunctionMode):
    """Lists the sites of the layer's op whenever that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: list[Site] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.gemmtune.moe.default:
            tensors, options, _ = read_arguments(args)
            if not few_tokens.takes_bucket(tensors, options, H100):
                self.sites += sites_of(tensors, options, saving=False)
        return func(*args, **(kwargs or {}))


def _read(document: Any, options: PlanOptions) -> tuple[Model, weights.Weights, dict[str, Any]]:
    """A mixture's sizes, its weights, and its config, which is empty for a built-in model."""
    if isinstance(document, str):
        model = BUILT_IN[document]
        return model, weights_of(model) if options.dtype else as_published(model), {}
    if not isinstance(document, dict) or not hf_config.is_config(document):
        raise InputError("--engine plans a model: give a built-in one or a config.json")
    if not (model := hf_config.read_config(document)).experts:
        raise InputError(f"{model.name} has no experts, and a plugin runs nothing else")
    if not options.dtype and (stated := hf_config.stated(document, "quantization_config")):
        try:
            method = read_quantisation(stated, hf_config.stated(document, "expert_dtype")).method
            if method == "mxfp4" and model.style != GPT_OSS:
                raise UnsupportedError("MXFP4 in any model but gpt-oss")
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the engine keeps its own kernel for {error}, so there is nothing to tune: give "
                "--dtype if you serve dequantised weights"
            ) from None
    return model, config_weights(document, options)[0], document


def _count_fusable(model: Model, found: weights.Weights) -> int:
    """How many more routed experts the shared ones would make, or 0 if they are unlike those."""
    count, rest = divmod(model.shared_intermediate, model.intermediate)
    scalings = {it.parts[0].scaling for it in found.dense if it.name.startswith("shared ")}
    return 0 if rest or scalings != {found.experts[0].scaling} else count


def _activation(model: Model, config: dict[str, Any]) -> Activation:
    """The experts' activation, with the limit and the slope that the engines read from a config."""
    limit, alpha = (hf_config.stated(config, key) for key in ("swiglu_limit", "swiglu_alpha"))
    for name, value in (("swiglu_limit", limit), ("swiglu_alpha", alpha)):
        if not isinstance(value, int | float | None):
            raise InputError(f"{name} is {shown(value)}: give a number")
    if limit and alpha:
        return Activation(alpha=float(alpha), beta=1.0, limit=float(limit))
    if model.style is None:
        raise UnsupportedError(
            f"the config does not say which activation an engine gives {model.name}'s experts: "
            "run the server under `gemmtune run`, and tune its record"
        )
    (named,) = (it for it, name in NAMED.items() if name == model.style.activation)
    named = named._replace(interleaved=model.style.interleaved)
    return named._replace(limit=float(limit)) if limit and named.function == "silu" else named


def _on_meta(
    experts: weights.Experts, shard: Shard, activation: Activation, dtype: torch.dtype
) -> Experts:
    """A shard as both engines store it: [E, N, K], with FP8's scales in float32."""
    count, scaling = shard.routed + shard.shared, experts.scaling
    is_biased = experts.style is not None and experts.style.biased

    def stack(n: int, k: int) -> tuple[Any, Any, Any]:
        """The values, and the scales and biases if there are any."""
        bias = _empty(count, n, dtype=dtype) if is_biased else None
        if scaling is None:
            return _empty(count, n, k, dtype=dtype), None, bias
        if scaling.packed:
            values, scale = (_empty(count, n, k // step).byte() for step in (2, scaling.depth))
            return values, scale, bias
        rows, depth = shard.block or (scaling.outer, WHOLE)
        scale = _empty(count, blocks_in(n, rows), blocks_in(k, depth), dtype=torch.float32)
        return _empty(count, n, k, dtype=torch.float8_e4m3fn), scale, bias

    first = stack(shard.width * (2 if activation.gated else 1), experts.hidden)
    values, scales, biases = zip(first, stack(experts.hidden, shard.width), strict=True)
    return Experts(*values, activation, *scales, shard.block, *biases, up_first=shard.up_first)
