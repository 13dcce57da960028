"""Makes the fused layer transformers' default experts. Dynamo traces this file.

A model that did not ask for the layer must not fail for it, so each call that the layer does not
take goes to the default that transformers would have chosen.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from gemmtune.core.errors import InputError
from gemmtune.integrations.faults import give_up, given_up, is_fault
from gemmtune.integrations.hooks import EXPERTS
from gemmtune.integrations.transformers import NAME, fp8, llama4, loading
from gemmtune.integrations.transformers.experts import for_stock
from gemmtune.runtime import tally
from gemmtune.runtime.devices import device_spec
from gemmtune.torch_compat import allows_tf32, constant_under_dynamo, is_exporting, is_transformed

Forward = Callable[..., Tensor]

MARK = "_default_experts"  # on `ExpertsInterface`, in a process where the default is ours


class _Default(enum.StrEnum):
    """Our name as a default. A process without gemmtune unpickles it as transformers' default."""

    OURS = NAME

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (moe.ExpertsInterface, MARK, _their_default())


def _their_default() -> str:
    return "auto" if "auto" in moe.ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def switch_default(model_class: Any) -> None:
    """Change what `PreTrainedModel` chooses where neither the user nor the model has chosen."""
    functions, interface = moe.ALL_EXPERTS_FUNCTIONS, moe.ExpertsInterface
    their_choice = model_class.get_correct_experts_implementation
    their_lookup = interface.get_interface
    their_default = _their_default()

    @functools.wraps(their_choice)
    def choose(model: Any, requested_experts: str | None) -> str:
        chosen = their_choice(model, requested_experts)
        if requested_experts is not None or EXPERTS in given_up:
            return chosen
        if chosen != their_default:
            return _Default.OURS if llama4.adapts(model) else chosen
        # A program may also choose by registering a function of its own under the default's name.
        origins = {getattr(functions[name], "__module__", "") for name in (chosen, "grouped_mm")}
        return _Default.OURS if origins == {moe.__name__} else chosen

    @functools.wraps(their_lookup)
    def look_up(registry: Any, experts_implementation: str, default: Forward) -> Forward:
        if experts_implementation != NAME:
            return their_lookup(registry, experts_implementation, default)
        theirs = their_lookup(registry, their_default, default)
        return functools.partial(_forward, registry[NAME], theirs) if NAME in registry else theirs

    loading.is_default = True
    setattr(interface, MARK, _Default.OURS)
    interface.get_interface = look_up
    model_class.get_correct_experts_implementation = choose


def _forward(
    ours: Forward, theirs: Forward, experts: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Run our experts, or else transformers'."""
    reason, theirs = _why_theirs(hidden_states), for_stock(experts, theirs)
    if not reason and fp8.is_fp8(experts):
        reason = _why_not_fp8(hidden_states.device)
    if torch.compiler.is_dynamo_compiling():
        try:
            return (theirs if reason else ours)(experts, hidden_states, *args, **kwargs)
        except InputError:
            return theirs(experts, hidden_states, *args, **kwargs)
    try:
        if not reason:
            return ours(experts, hidden_states, *args, **kwargs)
    except InputError as error:
        reason = str(error)
    except Exception as error:
        if not is_fault(error):
            raise
        give_up(EXPERTS, error)
        reason = given_up[EXPERTS]
    tally.left_to_torch("moe", reason, hidden_states, *_weights(experts))
    return theirs(experts, hidden_states, *args, **kwargs)


def _why_theirs(x: Tensor) -> str:
    """Why the layer should not even be tried on these tokens, or "" if it should."""
    if x.device.type not in ("cuda", "cpu"):
        return f"there is no kernel for {x.device.type}"
    if x.dtype == torch.float64:
        return "there is no kernel for float64"
    in_float32 = x.is_cuda and x.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    return _why_theirs_now(in_float32)


@constant_under_dynamo
def _why_theirs_now(in_float32_on_gpu: bool) -> str:
    if is_exporting():
        return "an exported program must run without gemmtune"
    if is_transformed():
        return "the layer has no rule for torch.func or forward-mode autograd"
    if in_float32_on_gpu and allows_tf32():
        return "it may use TF32, and gemmtune's float32 kernels do not"
    return given_up.get(EXPERTS, "")


@constant_under_dynamo
def _why_not_fp8(device: torch.device) -> str:
    """Off Hopper the layer would dequantise the weights, where transformers has FP8 kernels."""
    if device.type == "cuda" and not device_spec(device).is_hopper:
        return "gemmtune's FP8 kernels run by default only on Hopper"
    return ""


def _weights(experts: Any) -> list[Tensor]:
    weights = (getattr(experts, name, None) for name in ("gate_up_proj", "up_proj", "down_proj"))
    return [weight for weight in weights if isinstance(weight, Tensor)]
