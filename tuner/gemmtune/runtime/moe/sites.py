"""The GEMMs of a call of the layer, found by running its passes on meta tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.epilogue import blocks_in
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.moe.permute import empty_rows
from gemmtune.runtime import launch
from gemmtune.runtime.factors import Factor, Single, result_dtype
from gemmtune.runtime.moe.backward import run_backward
from gemmtune.runtime.moe.gemms import run_gemms
from gemmtune.runtime.moe.plan import (
    Options,
    PermuteKernels,
    checked_call,
    new_plan,
)
from gemmtune.runtime.moe.tensors import Tensors, gate_up_of, input_block, needed
from gemmtune.runtime.scaled import parts
from gemmtune.runtime.sites import site_of


def sites_of(t: Tensors, options: Options, saving: bool, needs: Sequence[bool] = ()) -> list[Site]:
    """List the sites of the forward pass or, with `needs`, the backward, by running it on meta.

    `down wgrad` has two: it reads rows if `down dgrad` takes a pass, and otherwise tokens.
    """
    rows, sites, block = checked_call(t, options), list[Site](), input_block(gate_up_of(t))

    takes_pass = False

    def multiply(
        a: Single,
        b: Factor,
        offs: Tensor,
        text: str = "",
        captures: Sequence[Tensor] = (),
        *_unused: Any,
        routing: Routing | None = None,
        **_unused_by_name: Any,
    ) -> list[Tensor]:
        form, groups = launch.checked_call(a, b, offs, text, captures, routing)
        site, _ = site_of(form, groups, a, b, text, captures, routing)
        sites.append(dataclasses.replace(site, ep_size=options.ep_size))
        graph = launch.graph_for(text, result_dtype(a, b))
        if routing is not None and form == "ragged_m":
            a = empty_rows(parts(a)[0], rows)
            if takes_pass and routing.shared is not None:
                routing.shared.append(a)
        return launch.empty_outputs(form, groups, a, b, graph)

    def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.new_empty(len(x), blocks_in(x.shape[1], block), dtype=torch.float32)
        return empty_rows(x.to(torch.float8_e4m3fn), len(x)), scale

    def route(ids: Tensor, *x: Tensor) -> tuple[Any, ...]:
        offs = ids.new_empty(len(t.w_down), dtype=torch.int32)
        return offs, Routing(ids.flatten(), ids), *(quantise(*x) if x else ())

    if rows:
        moves = (
            None if t.expert_ids is None else PermuteKernels(route, *[lambda *_, **__: None] * 4)
        )
        plan = dataclasses.replace(
            new_plan(t, options),
            moves=moves,
            quantise=quantise if block else None,
            multiply=multiply,
        )
        out, *saved = run_gemms(plan, t, options, saving)
        if needs:
            sites.clear()
            run_backward(plan, t, options, out, saved, needed(needs))
            takes_pass = True
            run_backward(plan, t, options, out, saved, needed(needs))
    return list(dict.fromkeys(sites))
