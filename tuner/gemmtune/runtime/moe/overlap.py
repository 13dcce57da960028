"""Running the backward pass's combine beside a weight gradient, which does not depend on it.

Alone, the combine is bound by memory and leaves the tensor cores idle. A few multiprocessors can do
all of it while the GEMM runs on the others. The GEMM's blocks take their tiles from a counter, so
those that start late take fewer. Neither kernel waits for a block of the other to start.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.kernels.moe import permute
from gemmtune.kernels.tl.binary import builds_for
from gemmtune.kernels.tl.signature import Entry
from gemmtune.runtime import async_compile, winners
from gemmtune.runtime.devices import device_spec, loading_on
from gemmtune.runtime.moe.plan import MAX_PLANS, Options
from gemmtune.runtime.sites import site_of
from gemmtune.torch_compat import sm_carveout

LEAST_BYTES = 32 << 20  # of rows; fewer are still in L2, and are added up in a few microseconds
# What one multiprocessor does in a microsecond. The combine has a load in flight for each choice.
FLOPS_PER_US, BYTES_PER_US_A_CHOICE, MOST_CHOICES = 5e6, 7.5e3, 8
SLACK = 1.4  # a combine that outlasts the GEMM costs far more than one that ends early
MOST_SHARE = 1 / 3  # of the multiprocessors


class PendingCombine:
    """The combine of `x`'s gradient, with the sums that are the routing weights' gradient."""

    def __init__(
        self, rows: Tensor, out: Tensor, places: Tensor, sums: tuple[Tensor, Tensor]
    ) -> None:
        self.rows, self.out, self.places, self.sums = rows, out, places, sums
        self.has_run = False

    def offered(
        self, a: Tensor, b: Tensor, groups: int, routing: Routing, options: Options
    ) -> Routing:
        """The routing for the weight gradient `a @ b`, with the combine if it can run beside."""
        if not may_overlap(self.rows):
            return routing
        site, rows = site_of("ragged_k", groups, a, b, "", (), routing)
        site, spec = dataclasses.replace(site, ep_size=options.ep_size), device_spec(a.device)
        candidate, _ = winners.choice_for(site, rows, spec, options.kernel)
        if not (blocks := blocks_beside(site, candidate.config, spec)):
            return routing
        entry = combine_entry(self.out, self.places, self.sums[1], spec)
        return routing._replace(
            beside=functools.partial(self.run, _loaded(entry, a.device), blocks=blocks)
        )

    def run(self, move: Callable[..., None], **options: int) -> None:
        """Launch the combine, unless that has been done."""
        if not self.has_run:
            move(self.rows, self.out, self.places, sums=self.sums, **options)
            self.has_run = True


def may_overlap(rows: Tensor) -> bool:
    """Whether the rows are worth it. Under a carve-out, two kernels together would exceed it."""
    return rows.is_cuda and rows.nbytes >= LEAST_BYTES and not sm_carveout()


def blocks_beside(site: Site, config: Config, device: Device) -> int:
    """How many multiprocessors end the combine before this GEMM ends, or 0 if it has too few."""
    if not config.get("dynamic"):
        return 0
    m, n, _ = site.sizes(1)
    row_bytes = site.token_width * ITEM_BYTES[site.dtype] * (1 + 1 / site.top_k)
    combine_us = row_bytes / (BYTES_PER_US_A_CHOICE * min(site.top_k, MOST_CHOICES))
    share = SLACK * combine_us / (combine_us + 2 * m * n / FLOPS_PER_US)
    return 2 * math.ceil(share * device.sms / 2) if share <= MOST_SHARE else 0  # clusters are pairs


def combine_entry(x: Tensor, ids: Tensor, weights: Tensor, device: Device) -> Entry:
    """The kernel that runs beside the GEMM, in a layer with arguments like these."""
    tokens = permute.Tokens(DTYPE_NAMES[x.dtype], x.shape[1], ids.shape[1])
    return permute.combine_on_few_entry(tokens, device, DTYPE_NAMES[weights.dtype])


@functools.lru_cache(maxsize=MAX_PLANS)
def _loaded(entry: Entry, device: torch.device) -> permute.Move:
    spec = device_spec(device)
    for error in async_compile.wait_for(builds_for([entry], spec), "the layer's combine").values():
        raise error
    with loading_on(device):
        return permute.Move(entry, spec)
