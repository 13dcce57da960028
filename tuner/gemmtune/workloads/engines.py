"""How vLLM and SGLang hold a model's experts on Hopper, and the batches that they run on them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gemmtune.core.buckets import bucket_of
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Load
from gemmtune.workloads.loads import rank_load, recorded_mix
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.quantisation import LEAST_DEPTH
from gemmtune.workloads.weights import Experts

Engine = Literal["vllm", "sglang"]

VLLM_CAPTURE_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
CAPTURE_SIZES: dict[Engine, tuple[int, ...]] = {
    "vllm": VLLM_CAPTURE_SIZES,
    "sglang": tuple(sorted((*VLLM_CAPTURE_SIZES, 12))),
}
PREFILL_SIZES = (2048, 8192)  # whose winners also serve half as many tokens, and twice as many
MXFP4_WIDTH_STEP = 64  # both engines pad a shard to a multiple of this, with zeros

# The architectures whose shared experts SGLang runs among the routed ones.
_FUSED_ALWAYS = ("Qwen3NextForCausalLM",)
_FUSED_WITHOUT_EP = (
    *("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Glm4vMoeForConditionalGeneration"),
    *("Glm5NextForConditionalGeneration", "MiniMaxM3SparseForCausalLM"),
    "MiniMaxM3SparseForConditionalGeneration",
)
_FUSED_AT_256_EXPERTS_WITHOUT_EP = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")


@dataclass(frozen=True)
class Shard:
    """What one rank holds of a layer: `routed` and `shared` experts, each of this `width`.

    `block` is the rows and the depth that share a scale. With `up_first`, the up projection's rows
    come before the gate's.
    """

    routed: int
    shared: int
    width: int
    block: tuple[int, int] | None
    up_first: bool


def fuses_shared_experts(engine: Engine, architectures: Any, experts: Experts, ep: int) -> bool:
    """Whether the engine by default adds this model's shared experts to the routed ones."""
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    listed = name in _FUSED_WITHOUT_EP
    listed |= name in _FUSED_AT_256_EXPERTS_WITHOUT_EP and experts.count == 256
    return engine == "sglang" and (name in _FUSED_ALWAYS or (listed and ep == 1))


def shards_of(engine: Engine, experts: Experts, shared: int, tp: int, ep: int) -> list[Shard]:
    """The distinct shards of a layer, on a server with `tp` and `ep` as the engine counts them."""
    if engine == "vllm" and ep > 1 and ep % tp:
        raise InputError(
            f"vLLM spreads the experts over all of its ranks, so --ep {ep} does not go with "
            f"--tp {tp}: give its tensor-parallel size times its data-parallel size"
        )
    if engine == "sglang" and tp % ep:
        raise InputError(f"SGLang's --ep divides its --tp, and {ep} does not divide {tp}")
    cuts = tp // ep if engine == "sglang" or ep == 1 else 1
    (routed, spare), (width, rest) = divmod(experts.count, ep), divmod(experts.width, cuts)
    if not routed or (spare and engine == "sglang"):
        raise InputError(f"--ep {ep} does not divide the {experts.count} experts: use a divisor")
    if rest:
        raise InputError(f"--tp {tp} does not divide the experts' width, {experts.width}")
    if experts.scaling and experts.scaling.packed:
        width = -(-width // MXFP4_WIDTH_STEP) * MXFP4_WIDTH_STEP
    block = _block(engine, experts, width, cuts)
    # There vLLM chooses FlashInfer's kernel, and lays the weights out for it.
    up_first = engine == "vllm" and ep > 1 and block == (128, 128) and experts.gated
    counts = (routed + 1, routed) if spare else (routed,)
    return [Shard(count, shared, width, block, up_first) for count in counts]


def _block(engine: Engine, experts: Experts, width: int, cuts: int) -> tuple[int, int] | None:
    """The block of a shard's scales. Where the shard would cut a block, vLLM makes them smaller."""
    if (scaling := experts.scaling) is None or scaling.depth == WHOLE or scaling.packed:
        return None
    if width % scaling.outer == 0 and (cuts == 1 or width % scaling.depth == 0):
        return scaling.outer, scaling.depth
    size = math.gcd(scaling.outer, scaling.depth, width, experts.hidden)
    if engine != "vllm" or size < LEAST_DEPTH:
        raise InputError(
            f"a rank's experts are {width} wide, which cuts their blocks of {scaling.describe()}, "
            "so the engine will not start: use a larger --ep or a smaller --tp"
        )
    return size, size


def token_counts(engine: Engine, choices: int) -> list[int]:
    """The middle capture size of each bucket of rows, and a prefill's sizes."""
    buckets = itertools.groupby(CAPTURE_SIZES[engine], lambda tokens: bucket_of(tokens * choices))
    middles = [sizes[len(sizes) // 2] for sizes in (list(group) for _, group in buckets)]
    return [*middles, *PREFILL_SIZES]


def shard_loads(
    experts: Experts, shard: Shard, tokens: int, options: PlanOptions
) -> Sequence[Load]:
    """A shard's loads. Every rank sees all the tokens, so other ranks' choices are its padding."""
    ep, choices = options.ep, experts.top_k + shard.shared
    if (rows := tokens * choices) > MAX_SIZE:
        raise InputError(f"{tokens} tokens make {rows} rows: use at most {MAX_SIZE // choices}")
    live = -(-tokens * experts.top_k // ep)
    if not options.loads:
        loads: Sequence[Load] = [rank_load(tokens, shard.routed * ep, experts.top_k, ep, live)]
    elif experts.count % ep:
        raise InputError(f"--load needs an --ep that divides the {experts.count} experts")
    else:
        loads = recorded_mix(options.loads, experts.count, live, ep)
    return [replace(it, rows=rows, sizes=it.sizes + (tokens,) * shard.shared) for it in loads]
