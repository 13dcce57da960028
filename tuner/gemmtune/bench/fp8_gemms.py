"""The `fp8-gemms` suite: the FP8 layer's two products alone, against DeepGEMM's.

`gemmtune` and `deepgemm` do the same work, on rows that are already gathered and quantised. `fused`
is the two launches of the layer itself, whose first also gathers, activates and quantises.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gemmtune
from gemmtune.bench import fp8
from gemmtune.bench.batches import SERVED_TOKENS, Batch, batches
from gemmtune.bench.case import Case, Race, describe_choice
from gemmtune.bench.external.deepgemm import PaddedGemm
from gemmtune.bench.peers import variants_of
from gemmtune.bench.rows import relative_error
from gemmtune.core.problem import Site, Task, flops, least_bytes
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.reference import call_product
from gemmtune.runtime import winners
from gemmtune.runtime.scaled import Scaled
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands

Recorded = tuple[Site, Launch, Operands]


def scaled_product(operands: Operands) -> Tensor:
    """gemmtune's grouped product of two scaled operands."""
    a, b, offs, a_scale, b_scale = *operands[:3], operands.a_scale, operands.b_scale
    assert offs is not None
    assert a_scale is not None
    assert b_scale is not None
    return gemmtune.grouped_mm(Scaled(a, a_scale), Scaled(b, b_scale), offs)


def launches_of(call: Callable[[], object]) -> list[Recorded]:
    """Make a call, and return each GEMM that it launched."""
    recorded: list[Recorded] = []

    def hook(launch_for: winners.LaunchFor, site: Site, *others: Any) -> Launch:
        launch = launch_for(site, *others)

        def recording(operands: Operands, allocate: Allocate) -> list[Tensor]:
            recorded.append((site, launch, operands))
            return launch(operands, allocate)

        return recording

    with winners.launch_hook(hook):
        call()
    return recorded


@dataclass
class Fp8GemmsCase(Case):
    """A model's two block-scaled grouped products, one after the other."""

    batch: Batch
    suite: str = "fp8-gemms"
    is_fp8 = True

    def __post_init__(self) -> None:
        self.name, self.kind = self.batch.name, self.batch.kind("prefill")
        self._sites = fp8.block_scaled_sites(self.batch.model)

    def _plain_tasks(self) -> list[Task]:
        return self.batch.tasks(dict(zip(("gate_up", "down"), self._sites, strict=True)))

    def tasks(self) -> list[Task]:
        return self._plain_tasks() + fp8.layer_tasks(self.batch)

    def work(self) -> tuple[int, int]:
        load = self.batch.load
        return sum(flops(s, load) for s in self._sites), sum(
            least_bytes(s, load) for s in self._sites
        )

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        load, inputs = self.batch.load, list[Operands]()
        for site, w in zip(self._sites, fp8.weights_of(self.batch.model, device), strict=True):
            shared = Operands(w.values, w.values.mT, b_scale=w.scale.mT)
            inputs.append(make_operands(site, load, device, seed=3, share=shared))
        plain = list(zip(self._sites, inputs, strict=True))
        padded = functools.cache(lambda: [PaddedGemm(operands, load) for operands in inputs])

        @functools.cache
        def fused() -> list[Recorded]:
            return launches_of(lambda: gemmtune.moe(*fp8.layer_arguments(self.batch, device)))

        def deepgemm() -> dict[str, Callable[[], Any]]:
            first, second = padded()
            return {
                "plain": lambda: [first(False), second(False)],
                "pdl": lambda: [first(True), second(True)],
            }

        calls: dict[str, Callable[[], Any]] = {"gemmtune": lambda: [*map(scaled_product, inputs)]}
        if "fused" in peers:
            calls["fused"] = lambda: [run(each, torch.empty_strided) for _, run, each in fused()]
        if "deepgemm" in peers:
            calls |= variants_of("deepgemm", deepgemm)

        def unpadded(name: str, results: Sequence[Tensor]) -> Sequence[Tensor]:
            return [out[padded()[0].rows] for out in results] if name == "deepgemm" else results

        @functools.cache
        def exact() -> list[Tensor]:
            return [call_product(site, operands, load.offsets) for site, operands in plain]

        bounds = functools.cache(lambda: [Expected(site, each, load) for site, each in plain])

        def fault(name: str, results: Any) -> str | None:
            if name == "fused":
                expected = [Expected(site, operands, load) for site, _, operands in fused()]
            else:
                expected, results = bounds(), [[out] for out in unpadded(name, results)]
            return next(filter(None, map(_fault, expected, results)), None)

        def error(name: str, results: Any) -> float | None:
            return None if name == "fused" else relative_error(unpadded(name, results), exact())

        return Race(calls, fault, lambda: describe_choice(self._plain_tasks(), device), error=error)


def _fault(expected: Expected, outputs: list[Tensor]) -> str | None:
    return expected.check(lambda *_: outputs)


def cases() -> list[Case]:
    found = map(Fp8GemmsCase, batches(SERVED_TOKENS))
    return [case for case in found if case.kind == "prefill"]
