"""How far a result is from its fp32 reference, row by row, so that one bad token cannot hide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmtune.validate.report import Check, judged

# Of a row's norm, after a whole layer's roundings.
TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.001}


@dataclass(frozen=True)
class Deviation:
    """The largest error in some comparisons, and a description of the first that was too large."""

    error: float = 0.0
    fault: str | None = None


def merged(deviations: Sequence[Deviation]) -> Deviation:
    """The largest of the errors, with the first of the faults."""
    fault = next((each.fault for each in deviations if each.fault), None)
    return Deviation(max(each.error for each in deviations), fault)


def row_errors(got: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance from the reference, over that row's norm or the typical one, if larger.

    NaN is infinitely wrong, and so is anything but zero where the whole reference is zero.
    """
    norms = torch.linalg.vector_norm(expected, dim=-1)
    scale = torch.maximum(norms, norms.square().mean().sqrt())
    distance = torch.linalg.vector_norm(got.float() - expected, dim=-1)
    errors = (distance / scale).nan_to_num(math.inf, posinf=math.inf)
    return errors.masked_fill(distance == 0, 0.0)


def off_by(error: float) -> str:
    return f"is off by {error:.1%}" if math.isfinite(error) else "is not finite, or should be zero"


def compared(name: str, deviations: Sequence[Deviation], note: str = "") -> Check:
    """Make a check that fails with the first fault, or else passes with the largest error."""
    worst = merged(deviations)
    detail = f"the worst row is off by {worst.error:.2g} of its norm"
    return judged(name, [worst.fault], f"{detail}, {note}" if note else detail)
