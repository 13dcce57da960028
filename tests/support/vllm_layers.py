"""vLLM's real expert layer on a CPU, filled by its own loader.

Only what needs a GPU is stood in for: the choice of a backend, and vLLM's compiled ops. Its Triton
kernels run in Triton's interpreter.
"""

import dataclasses
import functools
import importlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F

import gemmtune
from support import checkpoints, gpt_oss, served_plan
from support.checkpoints import EXPERTS, HIDDEN

# With no device visible, vLLM keeps Triton.
ENVIRONMENT = checkpoints.OFFLINE | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
MOE = "vllm.model_executor.layers.fused_moe"
COMPARED = 24  # tokens at start-up, since the interpreter is slow

config = None
backend = "TRITON"  # as on Hopper, for the layers that are made from now on
stock_calls = []  # the token counts with which vLLM's Triton experts have run
_numbers = itertools.count()


def load_engine():
    """Load the plugins and the worker as a server does, and open the CUDA path to CPU tensors."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    importlib.import_module("vllm.v1.worker.gpu_worker")
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe import expert_map_manager, fused_moe, utils
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe, triton_moe
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, unquantized

    moe_config = importlib.import_module(f"{MOE}.config")
    moe_config.current_platform = mock.Mock(
        wraps=moe_config.current_platform, is_cuda_alike=lambda: True
    )
    expert_map_manager.init_aiter_topK_meta_data = lambda **_: None
    fused_batched_moe._is_capturing_or_compiling = lambda: False
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gathered, _scattered
    unquantized._trtllm_bf16_lora_supported = lambda _: False
    unquantized._get_priority_backends = lambda *_: [unquantized.UnquantizedMoeBackend[backend]]
    fp8._get_priority_backends = lambda *_: [
        fp8.Fp8MoeBackend[name] for name in (backend, "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS")
    ]
    mxfp4._get_priority_backends_for_gpt_oss = lambda: [mxfp4.Mxfp4MoeBackend[backend]]
    mxfp4._user_moe_activation_override = lambda: None  # which needs a model's config
    triton = triton_moe.TritonExperts
    FusedMoEExperts.is_supported_config = staticmethod(lambda *_: (True, None))
    apply = triton.apply

    def counted(self, output, *args, **kwargs):
        stock_calls.append(len(output))
        return apply(self, output, *args, **kwargs)

    triton.apply = counted
    triton.activation = lambda _, activation, out, h: out.copy_(checkpoints.swiglu(h.float()))
    fused_moe.get_moe_configs = lambda *_: None  # whose files are named after the GPU
    fused_moe.moe_align_block_size = _aligned
    utils._fp8_quantize = _quantised
    _custom_ops.moe_sum = _summed
    _custom_ops.scaled_fp8_quant = lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)
    _custom_ops.silu_and_mul_per_block_quant = lambda h, **_: _quantised(
        checkpoints.swiglu(h.float()), None, False, (128, 128)
    )


def _aligned(ids, block, experts, expert_map, **_):
    """What vLLM's CUDA kernel gives: each local expert's choices, in whole blocks."""
    choices, owners = [], []
    for expert, place in enumerate(range(experts) if expert_map is None else expert_map.tolist()):
        own = (ids.flatten() == expert).nonzero()[: None if place >= 0 else 0, 0]
        choices.append(F.pad(own, (0, -len(own) % block), value=ids.numel()))
        owners += [place] * (len(choices[-1]) // block)
    choices = torch.cat(choices).int()
    return choices, torch.tensor(owners).int(), torch.tensor([len(choices)]).int()


def _quantised(x, _scale, _per_token, block, *_):
    scaled = gemmtune.quantise(x, (1, block[1] if block else None))
    return scaled.values, scaled.scale


def _summed(rows, out, ids=None, expert_map=None):
    if expert_map is not None:
        rows = rows.where(((ids >= 0) & (expert_map[ids] >= 0))[..., None], 0)
    out.copy_(rows.float().sum(1))


def _gathered(group, tensors, *_, **__):
    return [group.all_gather(it.view(torch.uint8), 0).view(it.dtype) for it in tensors]


def _scattered(group, tensor, *_, **__):
    return group.all_reduce(tensor).chunk(group.world_size)[group.rank_in_group]


def join(store, rank=0, copies=1, **parallel):
    """Make this process a rank of a server, of data-parallel `copies` with these settings."""
    global config
    from vllm import distributed
    from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config

    config = VllmConfig(parallel_config=ParallelConfig(**parallel))
    config.parallel_config.data_parallel_size = copies
    config.parallel_config.data_parallel_rank = config.parallel_config.data_parallel_index = (
        rank if copies > 1 else 0
    )
    ranks = config.parallel_config.world_size
    torch.distributed.init_process_group("gloo", f"file://{store}", None, ranks * copies, rank)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(
            ranks, rank % ranks, f"file://{store}", rank, "gloo"
        )
        distributed.initialize_model_parallel(ranks, backend="gloo")


def _quant_config(form):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if form == "per-channel FP8":
        settings = checkpoints.compressed_tensors_config(form)
        return get_quantization_config("compressed-tensors").from_config(settings)
    if form in checkpoints.BLOCKS:
        block = [128, 128] if form == "block FP8" else None
        return get_quantization_config("fp8")(True, weight_block_size=block)
    return get_quantization_config("gpt_oss_mxfp4")() if form == "MXFP4" else None


@dataclasses.dataclass
class Model(checkpoints.Checkpoint):
    """`options` are more arguments of vLLM's `FusedMoEFactory`."""

    options: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def layer(self):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

        settings = {
            "params_dtype": self.dtype,
            "quant_config": _quant_config(self.form),
            "prefix": f"model.layers.{next(_numbers)}.experts",
            "ckpt_names": ("gate_proj", "down_proj", "up_proj" if self.gated else None),
            "has_bias": self.biased,
            "n_shared_experts": self.shared,
            "fuse_shared_experts": self.shared > 0,
            "apply_router_weight_on_input": self.on_input,
            "routed_scaling_factor": self.routed_scale,
            "apply_routed_scale_to_output": True,
        }
        with set_current_vllm_config(config), torch.no_grad():
            sizes = EXPERTS, self.top_k, HIDDEN, self.inner
            layer = FusedMoEFactory(*sizes, **settings | self.options)
            self.load_into(layer.routed_experts)
        return layer

    @property
    def kernel(self):
        return self.layer.routed_experts.quant_method.moe_kernel

    def assert_planned(self, tp=1, ep=1):
        """`gemmtune plan --engine vllm` lists exactly the sites that this process has run."""
        fp8 = self.form.removeprefix("per-").removesuffix(" FP8") if "FP8" in self.form else None
        sizes, dtype = (HIDDEN, self.inner, EXPERTS, self.top_k), str(self.dtype).partition(".")[2]
        stated = served_plan.config_of(*sizes, fp8, self.shared, torch_dtype=dtype)
        served_plan.assert_plan_is_what_ran("vllm", stated, tp, ep, self.shared > 0)

    def run(self, x, ids, weights):
        from vllm.forward_context import set_forward_context

        routed = mock.patch.object(self.layer.router, "select_experts", return_value=(weights, ids))
        counts = torch.full((config.parallel_config.data_parallel_size,), len(x), dtype=torch.int32)
        step = set_forward_context(None, config, num_tokens=len(x), num_tokens_across_dp=counts)
        with routed, step, torch.inference_mode():
            return self.layer(x, torch.zeros(len(x), EXPERTS))


@dataclasses.dataclass
class GptOss(gpt_oss.GptOss, Model):
    """The layer as vLLM's gpt-oss makes and loads it."""

    form: str = "MXFP4"

    def __post_init__(self):
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        super().__post_init__()
        self.options |= {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}

    def load_into(self, layer):
        from vllm.utils.torch_utils import set_default_torch_dtype

        endings = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}
        for name, parameter in layer.named_parameters():
            shard, _, ending = name.partition("_")
            stack = self.tensors[f"{'down' if shard == 'w2' else 'gate_up'}_proj_{endings[ending]}"]
            for expert, part in enumerate(stack):
                parameter.weight_loader(parameter, part, name, f"gpt_oss_{shard}", expert)
        self.addresses = [it.data_ptr() for it in layer.parameters()]
        with set_default_torch_dtype(self.dtype):
            layer.quant_method.process_weights_after_loading(layer)


if __name__ == "__main__":  # a job for `gemmtune run`: one layer that we serve, and one with LoRA
    import sys

    from vllm.config import LoRAConfig

    from gemmtune.integrations.serving import comparison, guard

    guard.COMPARED_ON, comparison.TOKENS = ("cpu",), COMPARED
    load_engine()
    join(sys.argv[1])
    served, adapted = Model("float16"), Model("float16")
    errors = [served.error() for _ in range(3)]
    config.lora_config = LoRAConfig()
    print("RESULT", max(*errors, adapted.error(2)) < 1, stock_calls)
