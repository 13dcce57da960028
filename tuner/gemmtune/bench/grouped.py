"""The `grouped` suite: the gate-and-up projection of real models, on skewed routing."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

import gemmtune
from gemmtune.bench.case import Case, GemmCase, Kind, Race
from gemmtune.bench.peers import max_autotuned, quack_interface
from gemmtune.core.problem import Load, Site
from gemmtune.kernels.contract import Operands
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.loads import routed_load
from gemmtune.workloads.models import BUILT_IN
from gemmtune.workloads.sites import contiguous_site, gradient_sites

DECODE = (
    ("dsv2-lite", 16),
    ("dsv2-lite", 256),
    ("qwen3-30b", 16),
    ("qwen3-30b", 256),
    ("qwen3-next", 64),
    ("gpt-oss-20b", 64),
    ("mixtral", 16),
)
TRAINING = (
    ("dsv2-lite", 4096),
    ("qwen3-30b", 8192),
    ("qwen3-next", 8192),
    ("gpt-oss-20b", 4096),
    ("mixtral", 4096),
)


@dataclass
class GroupedCase(GemmCase):
    """A grouped GEMM with no epilogue, on one load."""

    name: str
    kind: Kind
    site: Site
    load: Load
    suite: str = "grouped"

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        operands = self.operands(device)
        a, b, offs = operands.a, operands.b, operands.offs
        assert offs is not None
        calls = {
            "gemmtune": lambda: gemmtune.grouped_mm(a, b, offs),
            "aten": lambda: aten_grouped_mm(a, b, offs),
            "inductor": max_autotuned(lambda a, b, offs: aten_grouped_mm(a, b, offs), a, b, offs),
            "quack": self._quack(operands),
        }
        return self.race_on(operands, calls, peers)

    def _quack(self, operands: Operands) -> Callable[[], Tensor]:
        assert operands.offs is not None
        bounds = torch.nn.functional.pad(operands.offs, (1, 0))
        ragged = {f"cu_seqlens_{self.site.row_axis}": bounds}
        return lambda: quack_interface().gemm(operands.a, operands.b, tuned=True, **ragged)


def _forward(model_name: str, tokens: int) -> tuple[Site, Load]:
    """The site and load of a model's gate-and-up projection."""
    model = BUILT_IN[model_name]
    load = routed_load(tokens, model.experts, model.top_k)
    sizes = load.rows, 2 * model.intermediate, model.hidden
    return contiguous_site("ragged_m", "bfloat16", *sizes, model.experts), load


def cases() -> list[Case]:
    found: list[Case] = [
        GroupedCase(f"{model}/{tokens}", "decode", *_forward(model, tokens))
        for model, tokens in DECODE
    ]
    for model, tokens in TRAINING:
        site, load = _forward(model, tokens)
        found.append(GroupedCase(f"{model}/{tokens}/forward", "forward", site, load))
        for name, gradient in gradient_sites(site, load.rows).items():
            found.append(GroupedCase(f"{model}/{tokens}/{name}", "backward", gradient, load))
    return found
