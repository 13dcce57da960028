"""The `unbacked` suite: a GEMM and its activation, compiled with the row count hidden.

`inductor` is max-autotune told the true size. `compiled` is default `torch.compile`, which is not.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemmtune.bench.case import Case, GemmCase, Kind, Race
from gemmtune.bench.peers import max_autotuned
from gemmtune.core.problem import Load, Site
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.loads import routed_load
from gemmtune.workloads.models import BUILT_IN

TOKENS = (16, 128)
WIDTH = 4096
MODEL = "qwen3-30b"


class _Activated(torch.nn.Module):
    """A dense GEMM with GELU, or a grouped one with SiLU."""

    def forward(self, a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
        if offs is None:
            return functional.gelu(a @ b)
        return functional.silu(aten_grouped_mm(a, b, offs))


@dataclass
class UnbackedCase(GemmCase):
    """A GEMM and its activation, which are grouped if the load has groups."""

    name: str
    n: int
    k: int
    load: Load
    kind: Kind = "decode"
    suite: str = "unbacked"

    @functools.cached_property
    def site(self) -> Site:  # type: ignore[override]
        """The site that the backend makes of the function, with its epilogue."""
        from gemmtune.compile.exported import sites_of

        device, groups = "cuda" if torch.cuda.is_available() else "cpu", len(self.load.sizes)
        empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=device)
        a, b = empty(self.load.rows, self.k), empty(*[groups] * bool(groups), self.n, self.k).mT
        offs = empty(groups, dtype=torch.int32) if groups else None
        (found,) = sites_of(torch.export.export(_Activated(), (a, b, offs)), backward=False)
        return found.site

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        from gemmtune.compile.backend import backend

        operands = self.operands(device)
        function, arguments = _Activated().forward, (operands.a, operands.b, operands.offs)
        calls = {
            "gemmtune": _rows_hidden(lambda *tensors: function(*tensors), backend, *arguments),
            "aten": lambda: function(*arguments),
            # Dynamo remembers sizes by code object, so each contender has its own.
            "inductor": max_autotuned(lambda *tensors: function(*tensors), *arguments),
            "compiled": _rows_hidden(lambda *tensors: function(*tensors), "inductor", *arguments),
        }
        return self.race_on(operands, calls, peers)


def _rows_hidden(
    function: Callable[..., Tensor], backend: Any, a: Tensor, *others: Tensor | None
) -> Callable[[], Tensor]:
    """A call of the function, compiled with the row count of `a` unbacked."""
    from gemmtune.torch_compat.compile import mark_unbacked

    hidden = a.detach()
    mark_unbacked(hidden, 0)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    return lambda: compiled(hidden, *others)


def cases() -> list[Case]:
    model = BUILT_IN[MODEL]
    found: list[Case] = [UnbackedCase(f"gelu/{rows}", WIDTH, WIDTH, Load(rows)) for rows in TOKENS]
    for tokens in TOKENS:
        load = routed_load(tokens, model.experts, model.top_k)
        found.append(
            UnbackedCase(f"{MODEL}/silu/{tokens}", 2 * model.intermediate, model.hidden, load)
        )
    return found
