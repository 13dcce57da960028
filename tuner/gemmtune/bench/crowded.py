"""The `crowded` suite: a training step's grouped GEMMs, alone and beside a collective.

The plain products are timed against `torch._grouped_mm`. The cases named `fused` are the expert
layer's own launches, which also gather rows or apply an epilogue, so torch has no peer for them.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from gemmtune.bench.batches import MODELS, Batch
from gemmtune.bench.case import Case, GemmCase, Kind, Race, describe_choice
from gemmtune.bench.grouped import GroupedCase
from gemmtune.core.problem import Load, Site
from gemmtune.runtime import winners
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import Model
from gemmtune.workloads.sites import contiguous_site, gradient_sites

BATCHES = (
    Batch(MODELS["olmoe"], 4096),
    Batch(MODELS["granite-3b"], 8192),
    Batch(MODELS["glm-4.5-air"], 4096),
    Batch(MODELS["gemma-4"], 8192),
)
# Of this one, only the first product is timed.
WIDE_GROUPS = Batch(Model("32-groups", hidden=2048, intermediate=768, experts=32, top_k=8), 4096)


@dataclass
class PlainCase(GroupedCase):
    """A grouped GEMM with no epilogue."""

    suite: str = "crowded"
    is_crowded = True

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        return super().race(device, {"aten"}.intersection(peers))


@dataclass
class FusedCase(GemmCase):
    """One of the layer's own GEMMs."""

    name: str
    kind: Kind
    site: Site
    load: Load
    suite: str = "crowded"
    is_crowded = True

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        site, rows, operands = self.site, self.load.rows, self.operands(device)
        expected = Expected(site, operands, self.load)

        def call() -> list[torch.Tensor]:
            return winners.launch_for(site, rows, device, None)(operands, torch.empty_strided)

        return Race(
            {"gemmtune": call},
            lambda _, results: expected.check(lambda *_: results),
            lambda: describe_choice(self.tasks(), device),
        )


def _plain_sites(batch: Batch) -> dict[str, Site]:
    """Both projections, each with its two gradients."""
    model, rows, sites = batch.model, batch.load.rows, dict[str, Site]()
    for name, n, k in (
        ("gate_up", 2 * model.intermediate, model.hidden),
        ("down", model.hidden, model.intermediate),
    ):
        site = contiguous_site("ragged_m", "bfloat16", rows, n, k, model.experts)
        steps = {"forward": site, **gradient_sites(site, rows)}
        sites |= {f"{name} {step}": each for step, each in steps.items()}
    return sites


def _cases_of(batch: Batch) -> Iterator[Case]:
    def named(prefix: str, label: str) -> tuple[str, Kind]:
        kind: Kind = "backward" if label.endswith("grad") else "forward"
        return f"{batch.name}/{prefix}{label.replace(' ', '/')}", kind

    plain = _plain_sites(batch)
    for label, site in plain.items():
        yield PlainCase(*named("", label), site, batch.load)
    for label, site in layer_sites(batch.model, "bfloat16", backward=True).items():
        if site not in plain.values():
            yield FusedCase(*named("fused/", label), site, batch.load)


def cases() -> list[Case]:
    return [*(case for batch in BATCHES for case in _cases_of(batch)), next(_cases_of(WIDE_GROUPS))]
