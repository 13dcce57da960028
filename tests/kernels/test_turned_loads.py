"""The loads that Triton's kernel makes for `mma.sync` give the same product, on any device."""

import pytest

from gemmtune.kernels.tl import variant
from support.epilogues import EPILOGUES, with_epilogue
from support.kernels import KERNELS, device, fault_of, load_of, site_of


@pytest.mark.parametrize(
    ("site", "swap_ab"),
    [
        (site_of("ragged_k", "mn", groups=2), False),
        (site_of("ragged_m", "kn", groups=2), True),
        (with_epilogue(site_of("ragged_m", "kk", n=144, groups=2), EPILOGUES["swiglu"]), True),
    ],
)
def test_a_turned_left_operand(monkeypatch, site, swap_ab):
    monkeypatch.setattr(variant, "uses_mma_sync", lambda device: True)
    kernel = KERNELS["triton.pointer"]
    config = next(c for c in kernel.space(site, device()) if c["swap_ab"] == swap_ab)
    assert variant.gemm_variant(site, config, device(), tma=False).mma_sync
    assert fault_of(kernel, site, config, load_of(site, [67, 5], 9)) is None
