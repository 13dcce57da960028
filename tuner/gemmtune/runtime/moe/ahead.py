"""Compiling all of a layer's kernels together, at its first call or trace."""

import torch

from gemmtune.core.target import Device
from gemmtune.kernels.tl.binary import builds_for
from gemmtune.runtime import async_compile, winners
from gemmtune.runtime.ahead import compile_clear_tail, on_meta, once
from gemmtune.runtime.async_compile import Need
from gemmtune.runtime.devices import runs_triton
from gemmtune.runtime.moe import few_tokens
from gemmtune.runtime.moe.plan import Options, checked_call, permute_entries
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import Tensors, can_be_trained
from gemmtune.torch_compat import import_gradient_checks


def meet(t: Tensors, options: Options, saving: bool) -> None:
    """Start to compile a layer on a GPU, unless one like it has been met. Tensors may be fake."""
    form = t.x.dtype, t.w_gate_up.dtype, t.offs is None, t.w_up is None
    kind = form, options.activation, options.kernel, options.ep_size, saving
    once(kind, t.x, t.w_down, compile_layer, t, options, saving)


def compile_layer(t: Tensors, options: Options, saving: bool, spec: Device) -> None:
    """Queue the kernels of this forward pass, and behind them those of the backward pass.

    A call that needs no gradient is often followed by training. If it finds the cache cold, spare
    cores compile the defaults for that too, unless it is clearly inference.
    """
    like, family = Tensors._make(None if v is None else on_meta(v) for v in t), options.kernel
    rows = checked_call(like, options) if type(t.x.shape[0]) is int else None
    forward = sites_of(like, options, saving)
    started = winners.compile_ahead(forward, rows, family, spec, Need.NOW)
    if runs_triton(t.x.device, family):
        started += async_compile.start(builds_for(permute_entries(like, spec), spec), Need.NOW)
    if not saving:
        async_compile.start(few_tokens.builds_for(like, options, spec), Need.NOW)
    if t.offs is not None:
        compile_clear_tail(t.x.dtype, spec)
    trainable = can_be_trained(t)
    if saving:
        needs = [v is not None and v.requires_grad for v in t]
        # A compiled graph's tensors are detached, and the next layer's `x` needs a gradient.
        needs = [True, *needs[1:]] if any(needs) else trainable
        winners.compile_ahead(sites_of(like, options, True, needs), rows, family, spec, Need.SOON)
    elif started and t.w_down.dtype == t.x.dtype and not torch.is_inference_mode_enabled():
        training = sites_of(like, options, True) + sites_of(like, options, True, trainable)
        winners.compile_ahead(training, rows, family, spec, Need.PERHAPS)
    else:
        return
    if started:
        import_gradient_checks()  # while the workers compile
