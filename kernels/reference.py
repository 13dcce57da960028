"""The fp32 reference. It shares no code with any kernel."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from gemmtune.core.problem import Site


def product(site: Site, a: Tensor, b: Tensor, offsets: Sequence[int] | None) -> Tensor:
    """The fp32 product, one group at a time. What lies past the last offset is zero."""
    if not site.ragged:
        return a.float() @ b.float()
    assert offsets is not None
    m, n = a.shape[-2], b.shape[-1]
    shape = (len(offsets), m, n) if site.form == "ragged_k" else (m, n)
    out = a.new_zeros(shape).float()
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets])):
        if start == end:
            continue
        if site.form == "ragged_m":
            out[start:end] = a[start:end].float() @ b[group].float()
        elif site.form == "ragged_n":
            out[:, start:end] = a[group].float() @ b[:, start:end].float()
        else:
            out[group] = a[:, start:end].float() @ b[start:end].float()
    return out
