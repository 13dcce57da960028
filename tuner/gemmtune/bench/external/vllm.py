"""vLLM's layer, on 16-bit or block-scaled FP8 weights: its own kernel, launcher and configs."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from gemmtune.bench.external import VLLM_CONFIGS, VLLM_MODULE, import_peer
from gemmtune.runtime.scaled import Scaled, parts

CARDS = ("H100_80GB_HBM3", "H100", "H200")
BLOCK_SHAPE = [128, 128]

Config = dict[str, int]


@functools.cache
def vllm_configs(
    tokens: int, experts: int, inner: int, hidden: int, top_k: int, is_fp8: bool
) -> dict[str, Config]:
    """The distinct configs that vLLM has for one rank's layer, by their origin.

    Those are its rule's, and the nearest in its tuned file for each Hopper card.
    """
    vllm = import_peer(VLLM_MODULE)
    form = ("fp8_w8a8", BLOCK_SHAPE) if is_fp8 else (None, None)
    configs = {"rule": vllm.get_default_config(tokens, experts, inner, hidden, top_k, *form)}
    suffix = "_dtypefp8_w8a8_block_shape128_128" * is_fp8
    for card in CARDS:
        name = f"E{experts}_N{inner}_device_nameNVIDIA_{card}{suffix}.json"
        if (path := Path(str(vllm.__file__)).parent / VLLM_CONFIGS / name).exists():
            table = {int(m): c for m, c in json.loads(path.read_text()).items() if m.isdecimal()}
            if (config := table[min(table, key=lambda m: abs(m - tokens))]) not in configs.values():
                configs[card] = config
    return configs


def vllm_layers(
    x: Tensor,
    w_gate_up: Tensor | Scaled,
    w_down: Tensor | Scaled,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
) -> dict[str, Callable[[], Tensor]]:
    """The layer under each of its `vllm_configs`."""
    experts, hidden, inner = parts(w_down)[0].shape
    configs = vllm_configs(len(x), experts, inner, hidden, ids.shape[1], isinstance(w_down, Scaled))
    arguments = x, w_gate_up, w_down, ids, weights, expert_map
    return {name: functools.partial(vllm_layer, it, *arguments) for name, it in configs.items()}


def vllm_layer(
    config: Config,
    x: Tensor,
    w_gate_up: Tensor | Scaled,
    w_down: Tensor | Scaled,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Run the launches of vLLM's `TritonExperts`. With an `expert_map`, the ids are global."""
    import triton.language as tl

    from gemmtune.bench.external import vllm_helpers as helpers

    vllm = import_peer(VLLM_MODULE)
    vllm.moe_align_block_size = helpers.moe_align_block_size  # type: ignore[attr-defined]
    (w_first, first_scale), (w_second, second_scale) = parts(w_gate_up), parts(w_down)
    (tokens, top_k), (experts, hidden, inner) = ids.shape, w_second.shape
    is_fp8, is_mapped = second_scale is not None, expert_map is not None
    gemm = functools.partial(
        vllm.invoke_fused_moe_triton_kernel,
        config=config,
        compute_type=getattr(tl, str(x.dtype).removeprefix("torch.")),
        use_fp8_w8a8=is_fp8,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
        block_shape=BLOCK_SHAPE if is_fp8 else None,
    )
    values, scales = helpers.quantise(x, gated=False) if is_fp8 else (x, None)
    every = experts if expert_map is None else len(expert_map)
    tiles = vllm._prepare_expert_assignment(
        ids, config, tokens, top_k, every, expert_map, ignore_invalid_experts=is_mapped
    )
    first, second = x.new_empty(tokens, top_k, 2 * inner), x.new_empty(tokens, top_k, hidden)
    gemm(values, w_first, first, scales, first_scale, None, *tiles, False, top_k)
    rows = first.flatten(0, 1)
    values, scales = helpers.quantise(rows, gated=True) if is_fp8 else (helpers.swiglu(rows), None)
    gemm(values, w_second, second, scales, second_scale, weights, *tiles, True, 1)
    return helpers.sum_choices(second, ids, expert_map)
