"""The `rowwise` suite: the gate-and-up projection with a scale for each row and each column."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmtune.bench.batches import Batch, batches
from gemmtune.bench.case import Case, GemmCase, Kind, Race, describe_choice
from gemmtune.bench.fp8_gemms import scaled_product
from gemmtune.bench.rows import relative_error, row_fault
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.keys import canonical_json
from gemmtune.core.problem import Load, Site
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.library.fp8 import GROUP_SCALES
from gemmtune.kernels.reference import call_product, product
from gemmtune.runtime.backend_ops import padded_grouped_mm
from gemmtune.search.verify.check import Expected
from gemmtune.torch_compat import aten_scaled_mm

TOKENS = {"olmoe": (4096,), "glm-4.5-air": (64, 4096)}
TRAINED = {"olmoe": (4096,), "granite-3b": (8192,)}
# Of a row's norm. Torch's fast mode never moves its sums to fp32, so it is held to no less.
TOLERANCE = 0.03


@dataclass
class RowwiseCase(GemmCase):
    """One grouped product, as FP8 training runs it."""

    batch: Batch
    suite: str = "rowwise"
    is_fp8 = True

    def __post_init__(self) -> None:
        model, scaling = self.batch.model, Scaling(1, WHOLE)
        self.name, self.kind = self.batch.name, self.batch.kind("forward")
        sizes = None, 2 * model.intermediate, model.hidden, model.experts
        self.site = Site("ragged_m", "float8_e4m3fn", *sizes, a_scaling=scaling, b_scaling=scaling)
        self.load = self.batch.load

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        operands = self.operands(device)
        assert operands.a_scale is not None
        assert operands.b_scale is not None
        scales = operands.a_scale[:, 0], operands.b_scale[:, 0]
        aten = functools.partial(aten_scaled_mm, operands.a, operands.b, *scales, operands.offs)
        calls = {"gemmtune": lambda: scaled_product(operands)} | _modes(aten, peers)
        exact = call_product(self.site, operands, self.load.offsets)

        def fault(name: str, result: Tensor) -> str | None:
            if name == "aten":
                return row_fault(result, exact, TOLERANCE)
            return Expected(self.site, operands, self.load).check(lambda *_: [result])

        return Race(
            calls,
            fault,
            lambda: describe_choice(self.tasks(), device),
            error=lambda _, result: relative_error([result], [exact]),
        )


@dataclass
class WeightGradientCase(GemmCase):
    """That product's weight gradient, as the backend runs it in place of ATen's op."""

    batch: Batch
    suite: str = "rowwise"
    kind: Kind = "backward"
    is_fp8 = True

    def __post_init__(self) -> None:
        model, self.name = self.batch.model, f"{self.batch.name}/wgrad"
        # Torch asserts on the device unless each group is a positive multiple of 16.
        sizes = tuple(max(-(-size // 16), 1) * 16 for size in self.batch.load.sizes)
        self.load = Load(sum(sizes), sizes)
        shape = 2 * model.intermediate, model.hidden, None, model.experts
        site = Site("ragged_k", "float8_e4m3fn", *shape, epilogue=GROUP_SCALES)
        self.site = replace(site, padded=True, fast_accum=True)  # as torchao calls it

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        (a, b, offs, *_), groups = self.operands(device), self.site.groups
        assert offs is not None
        rows = torch.rand(groups, len(a), 1, device=device) + 0.5
        columns = torch.rand(groups, 1, b.shape[1], device=device) + 0.5
        aten = functools.partial(aten_scaled_mm, a, b, rows.flatten(), columns.flatten(), offs)
        exact = product(self.site, a, b, self.load.offsets).mul_(rows).mul_(columns)
        text = canonical_json(GROUP_SCALES)

        def ours() -> Tensor:
            return padded_grouped_mm(a, b, offs, text, [rows, columns], [], fast_accum=True)[0]

        return Race(
            {"gemmtune": ours} | _modes(aten, peers),
            lambda _, result: row_fault(result, exact, TOLERANCE),
            lambda: describe_choice(self.tasks(), device),
            error=lambda _, result: relative_error([result], [exact]),
        )


def _modes(aten: Callable[..., Tensor], peers: Collection[str]) -> dict[str, Callable[[], Any]]:
    return {"aten:promoting": aten, "aten:fast": lambda: aten(fast=True)} if "aten" in peers else {}


def cases() -> list[Case]:
    forward: list[Case] = [RowwiseCase(batch) for batch in batches(TOKENS)]
    return forward + [WeightGradientCase(batch) for batch in batches(TRAINED)]
