"""Loads gpt-oss's MXFP4 experts as the checkpoint holds them. Dynamo traces this file.

transformers' own quantiser swizzles them for kernels from its hub, or else dequantises them. Ours
keeps the checkpoint's tensors under their own names, so loading and saving convert nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

import gemmtune
from gemmtune.core.errors import UnsupportedError, escaped
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.integrations.transformers.experts import NAME
from gemmtune.kernels.epilogue.formats import fp4_values

_PROJECTIONS = ("gate_up_proj", "down_proj")


class Mxfp4Experts(nn.Module):
    """A `GptOssExperts` whose weights are uint8 `_blocks` [E, N, K/32, 16] and `_scales`.

    It is no subclass, since transformers would then initialise weights that it does not have.
    """

    _apply_gate = GptOssExperts._apply_gate

    def __init__(self, plain: Any) -> None:
        super().__init__()
        vars(self).update({key: it for key, it in vars(plain).items() if key not in vars(self)})
        for name in _PROJECTIONS:
            experts, k, n = getattr(plain, name).shape
            if k % MX_BLOCK:
                raise UnsupportedError(f"{name} is {k} deep, but MXFP4 has blocks of {MX_BLOCK}")
            blocks = torch.empty(experts, n, k // MX_BLOCK, MX_BLOCK // 2, device="meta").byte()
            for suffix, empty in (("blocks", blocks), ("scales", blocks.sum(-1).byte())):
                setattr(self, f"{name}_{suffix}", nn.Parameter(empty, requires_grad=False))
            setattr(self, f"{name}_bias", getattr(plain, f"{name}_bias"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = self.config._experts_implementation == NAME  # type: ignore[union-attr]
        return GptOssExperts.forward(self if is_ours else _Dequantised(self), *args, **kwargs)

    def scaled(self, name: str) -> gemmtune.Scaled:
        """A view of one projection's weights, [E, N, K]."""
        values = getattr(self, f"{name}_blocks").flatten(-2).view(torch.float4_e2m1fn_x2)
        return gemmtune.Scaled(values, getattr(self, f"{name}_scales").view(torch.float8_e8m0fnu))

    def run_dequantised(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Call one of transformers' own implementations, on a passing copy of the weights."""
        return forward(_Dequantised(self), *args, **kwargs)


class _Dequantised:
    """The experts, as transformers' own implementations read them."""

    def __init__(self, experts: Any) -> None:
        self._experts, dtype = experts, experts.down_proj_bias.dtype
        for name in _PROJECTIONS:
            blocks, scales = (getattr(experts, f"{name}_{part}") for part in ("blocks", "scales"))
            each = [_decoded(*one).to(dtype) for one in zip(blocks, scales, strict=True)]
            setattr(self, name, torch.stack(each).mT)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def _decoded(blocks: Tensor, scales: Tensor) -> Tensor:
    """An expert's weights in float32, straight from bytes: torch cannot save a graph with FP4."""
    values = fp4_values(torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2))
    powers = torch.exp2(scales.float() - 127).where(scales != 255, torch.nan)
    return (values * powers[..., None]).flatten(-2)


class Mxfp4Quantiser(Mxfp4HfQuantizer):
    """transformers' quantiser, for a checkpoint that is in MXFP4 already."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Our layer runs anywhere, and needs no other package."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if kwargs.get("use_kernels"):  # a kernel from the hub will replace the whole block
            self.quantization_config.dequantize = True
            return
        skipped = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, skipped):
                model.set_submodule(name, Mxfp4Experts(module))
        self._shapes = {
            name.partition("layers.")[2]: list(tensor.shape)
            for name, tensor in model.named_parameters()
            if _is_packed(name)
        }
        # The loader would cast any other dtype to bytes.
        for path in kwargs.get("checkpoint_files") or ():
            if str(path).endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    for name in filter(_is_packed, file.keys()):
                        part = file.get_slice(name)
                        self._check(name, part.get_dtype(), part.get_shape())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """transformers does not check a quantised model's shapes, wherever they came from."""
        for name, tensor in model.named_parameters():
            if _is_packed(name):
                self._check(name, "U8", list(tensor.shape))

    def _check(self, name: str, dtype: str, shape: list[int]) -> None:
        expected = self._shapes.get(name.partition("layers.")[2])
        if expected is not None and (dtype, shape) != ("U8", expected):
            other = ", as in NVFP4" * (dtype == "F8_E4M3")
            raise UnsupportedError(
                f"the checkpoint's {escaped(name)} is {dtype} {shape}{other}, but this model's "
                f"MXFP4 is U8 {expected}: gemmtune takes no other 4-bit format"
            )

    def get_weight_conversions(self) -> list[Any]:
        return super().get_weight_conversions() if self.quantization_config.dequantize else []

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through the experts, so adapters can be trained."""
        return True


def _is_packed(name: str) -> bool:
    return name.endswith(("_proj_blocks", "_proj_scales"))
