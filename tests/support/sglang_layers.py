"""SGLang's real expert layer on a CPU.

Only what needs a GPU is stood in for. SGLang's Triton kernels run in Triton's interpreter.
"""

import dataclasses
import functools
import types
from importlib import import_module
from unittest import mock

import torch
import torch.nn.functional as F

from support import gpt_oss
from support.checkpoints import BLOCKS, EXPERTS, HIDDEN, Checkpoint, compressed_tensors_config

MOE = "sglang.srt.layers.moe"
# In place of a file that is named after the GPU. The interpreter's time goes by the tile.
TILES = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 256, "GROUP_SIZE_M": 1}


def load_engine():
    """Load the plugins as a server does, and return SGLang's kernel module."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return open_to_cpu()


def open_to_cpu():
    """Let SGLang's path for a GPU take CPU tensors."""
    import_module(f"{MOE}.fused_moe_triton.layer")
    import_module("sglang.srt.distributed.bootstrap")
    kernels = import_module(f"{MOE}.moe_runner.triton_utils.fused_moe")
    for name in ("inplace_fused_experts", "outplace_fused_experts"):
        torch.library.impl(f"sglang::{name}", "cpu", getattr(kernels, name).__wrapped__)
    kernels.moe_align_block_size = _aligned
    # The sum, which applies the routed scaling, takes its branches for a GPU.
    on_gpu = {"moe_sum_reduce": kernels.moe_sum_reduce_triton, "is_arch_support_pdl": lambda: True}
    as_on_gpu = mock.patch.dict(vars(kernels), on_gpu, _is_cuda=True)
    kernels.moe_combine_topk = as_on_gpu(kernels.moe_combine_topk)
    configs = import_module(f"{MOE}.moe_runner.triton_utils.fused_moe_triton_config")
    configs.get_moe_configs = lambda *_, **__: {1: dict(TILES)}
    import_module(f"{MOE}.token_dispatcher.standard").get_device = lambda: "cpu"
    return kernels


def _aligned(ids, block, experts):
    """What SGLang's CUDA kernel gives: each expert's choices in whole blocks, from id -1 on."""
    choices, owners = [], []
    for expert in range(-1, experts):
        own = (ids.flatten() == expert).nonzero()[:, 0]
        choices.append(F.pad(own, (0, -len(own) % block), value=ids.numel()))
        owners += [expert] * (len(choices[-1]) // block)
    choices = torch.cat(choices).int()
    return choices, torch.tensor(owners).int(), torch.tensor([len(choices)]).int()


def join(store, rank=0, ranks=1, ep_size=1):
    """Make this process a rank of a server, over gloo."""
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", tp_size=ranks, ep_size=ep_size)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=rank))
    bootstrap.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
    new_group = parallel_state.init_model_parallel_group
    only_gloo = dict.fromkeys(
        ("use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"), False
    )
    parallel_state.init_model_parallel_group = lambda *a, **k: new_group(*a, **k | only_gloo)
    parallel_state.initialize_model_parallel(backend="gloo")


def _quant_config(form):
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    if form == "block FP8":
        return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    if form in BLOCKS:
        config = compressed_tensors_config(form)
        return compressed_tensors.CompressedTensorsConfig.from_config(config)
    return None


@dataclasses.dataclass
class Model(Checkpoint):
    """A checkpoint in SGLang's `FusedMoE`, which also gets the keywords in `options`."""

    options: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def layer(self):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        layer = FusedMoE(
            EXPERTS + self.shared,
            HIDDEN,
            self.inner,
            layer_id=0,
            top_k=self.top_k + self.shared,
            num_fused_shared_experts=self.shared,
            params_dtype=self.dtype,
            reduce_results=True,
            quant_config=_quant_config(self.form),
            prefix="experts",
            apply_router_weight_on_input=self.on_input,
            routed_scaling_factor=None if self.routed_scale == 1 else self.routed_scale,
            with_bias=self.biased,
            is_gated=self.gated,
            **self.options,
        )
        self.load_into(layer)
        if self.form not in BLOCKS:
            layer.quant_method._forward_method = layer.quant_method.forward_cuda
        return layer

    def run(self, x, ids, weights, **keywords):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        with torch.no_grad():
            return self.layer(x, StandardTopKOutput(weights, ids, weights), **keywords)


@dataclasses.dataclass
class GptOss(gpt_oss.GptOss, Model):
    """SGLang's own block of gpt-oss, with the `runner` that it chooses on Hopper."""

    form: str = "MXFP4"
    runner: str = "triton_kernel"  # or with expert parallelism "auto"

    @functools.cached_property
    def block(self):
        from sglang.srt.layers.moe import MoeRunnerBackend
        from sglang.srt.layers.quantization import mxfp4
        from sglang.srt.models.gpt_oss import GptOssForCausalLM, GptOssSparseMoeBlock
        from sglang.srt.runtime_context import get_flags

        sizes = {"hidden_size": HIDDEN, "intermediate_size": self.inner, "dtype": self.dtype}
        routing = {"num_local_experts": EXPERTS, "num_experts_per_tok": self.top_k}
        config = types.SimpleNamespace(**sizes, **routing, hidden_act="silu", swiglu_limit=7.0)
        with (
            mock.patch.object(get_flags().moe, "runner_backend", MoeRunnerBackend(self.runner)),
            mock.patch.object(mxfp4, "has_triton_kernels", True),
        ):
            block = GptOssSparseMoeBlock(0, config, mxfp4.Mxfp4Config(None, True))
        block.config, block.experts.reduce_results = config, True
        named = [(f"experts.{name}", tensor) for name, tensor in self.tensors.items()]
        GptOssForCausalLM._load_mxfp4_experts_weights(block, named)
        self.addresses = [it.data_ptr() for it in block.experts.parameters()]
        block.experts.quant_method.process_weights_after_loading(block.experts)
        return block

    @property
    def layer(self):
        return self.block.experts
