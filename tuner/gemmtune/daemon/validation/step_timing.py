"""Timing one rank's experts, forward and backward, on gemmtune's kernels and on torch's."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemmtune.core.errors import first_line
from gemmtune.runtime.ops import grouped_mm
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.validate.moe.checks import MoeReport
from gemmtune.workloads.loads import rank_load

ROUNDS = 15


def step_times(report: MoeReport, device: str) -> dict[str, Any]:
    """The fields to add to a report: `step_us`, or `step_skipped` if torch refuses the sizes."""
    try:
        return {"step_us": _measure(report, torch.device(device))}
    except Exception as error:
        return {"step_skipped": first_line(error)}


def _measure(report: MoeReport, device: torch.device) -> dict[str, float]:
    """The median microseconds of a compiled step, under the keys `gemmtune` and `stock`."""
    model, experts = report.model, report.model.experts // report.world
    tokens, ranks = report.tokens, report.world
    load = rank_load(tokens * ranks, model.experts, model.top_k, ranks, tokens * model.top_k)
    offs = torch.tensor(load.offsets, dtype=torch.int32, device=device)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, dtype=getattr(torch, model.dtype), device=device)
        return values.div_(shape[-1] ** 0.5)

    rows, dy = normal(load.rows, model.hidden), normal(load.rows, model.hidden)
    gate_up = normal(experts, model.intermediate * (1 + model.gated), model.hidden)
    down = normal(experts, model.hidden, model.intermediate)
    leaves = [leaf.requires_grad_() for leaf in (rows, gate_up, down)]

    def step_with(product: Callable[..., Any], backend: str) -> Callable[[], object]:
        def block(rows: Tensor, gate_up: Tensor, down: Tensor, offs: Tensor) -> Any:
            inner = product(rows, gate_up.transpose(-2, -1), offs=offs)
            if not model.gated:
                return product(functional.silu(inner), down.transpose(-2, -1), offs=offs)
            gate, up = inner.chunk(2, dim=1)
            return product(functional.silu(gate) * up, down.transpose(-2, -1), offs=offs)

        compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=False)
        return lambda: torch.autograd.grad(compiled(rows, gate_up, down, offs), leaves, dy)

    stock = "aot_eager" if report.backend == "aot_eager" else "inductor"
    steps = {
        "gemmtune": step_with(grouped_mm, report.backend),
        "stock": step_with(functional.grouped_mm, stock),
    }
    for step in steps.values():
        step()  # compiles
    samples_us = time_interleaved(list(steps.values()), ROUNDS, device)
    return {name: statistics.median(us) for name, us in zip(steps, samples_us, strict=True)}
