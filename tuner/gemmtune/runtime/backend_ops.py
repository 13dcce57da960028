"""The ops that only the backend puts into a graph. Autograd has run by then, so they have none.

`paired_mm` is `mm` of two weights side by side, with a gate as its epilogue. `padded_grouped_mm` is
`grouped_mm` in place of ATen's FP8 op, whose rules its offsets obey. Their functions are also what
Inductor's code calls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.runtime.custom_ops import count_flops
from gemmtune.runtime.factors import Factor, Pair, Single, result_dtype
from gemmtune.runtime.launch import SiteFacts, checked_call, empty_outputs, graph_for, run
from gemmtune.runtime.scaled import joined
from gemmtune.torch_compat import hidden_from_dynamo

_library = torch.library.Library("gemmtune", "FRAGMENT")
_COMMON = "str epilogue, Tensor[] captures, float[] scalars"
_SCALES = "Tensor? a_scale=None, Tensor? b_scale=None"
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_PADDED = {fast: SiteFacts(padded=True, fast_accum=fast) for fast in (False, True)}


def paired_mm(
    a: Tensor,
    b: Tensor,
    b_second: Tensor,
    epilogue: str,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    call: Any = run,
) -> list[Tensor]:
    return call(a, Pair(b, b_second, -1), None, epilogue, captures, scalars)


def padded_grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    epilogue: str,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    fast_accum: bool,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    call: Any = run,
) -> list[Tensor]:
    factors = joined(a, a_scale), joined(b, b_scale)
    return call(*factors, offs, epilogue, captures, scalars, facts=_PADDED[fast_accum])


def _fake_run(
    a: Single,
    b: Factor,
    offs: Tensor | None,
    text: str,
    captures: Sequence[Tensor],
    *_: Any,
    **__: Any,
) -> list[Tensor]:
    form, groups = checked_call(a, b, offs, text, captures)
    return empty_outputs(form, groups, a, b, graph_for(text, result_dtype(a, b)))


def _register(function: Any, arguments: str, products: int) -> None:
    name = function.__name__
    _library.define(f"{name}(Tensor a, Tensor b, {arguments}) -> Tensor[]", tags=_TAGS)
    _library.impl(name, hidden_from_dynamo(function), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"gemmtune::{name}", lambda *args: function(*args, call=_fake_run), lib=_library
    )
    count_flops(
        [getattr(torch.ops.gemmtune, name)],
        lambda a, b, *_, **__: 2 * products * a[-2] * a[-1] * b[-1],
    )


_register(paired_mm, f"Tensor b_second, {_COMMON}", products=2)
_register(padded_grouped_mm, f"Tensor offs, {_COMMON}, bool fast_accum, {_SCALES}", products=1)
