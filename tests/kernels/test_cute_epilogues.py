"""The CuTe kernel's epilogues, in each way that its accumulators can lie."""

import random

import pytest

import gemmtune
from support.epilogues import EPILOGUES, swiglu, with_epilogue
from support.kernels import KERNELS, ON_GPU, device, fault_of, load_of, site_of

pytestmark = pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")

FORWARD, DGRAD, DENSE = ("ragged_m", "kk"), ("ragged_m", "kn"), ("dense", "kk")
BATCHED, WGRAD = ("batched", "kn"), ("ragged_k", "mn")
FUNCTIONS = EPILOGUES | {
    "expert bias": lambda x, t: swiglu(x + gemmtune.per_group(t.experts, t.offs, x), t)
}

# The epilogue, the layout, and whether the product is transposed in registers.
CASES = [
    ("swiglu", DENSE, False),
    ("swiglu", DGRAD, True),
    ("swiglu with its input", FORWARD, True),
    ("swiglu with its input", BATCHED, False),
    ("geglu of a view", FORWARD, True),
    ("glu", FORWARD, False),
    ("expert bias", FORWARD, True),
    ("swiglu gradient", DGRAD, True),
    ("swiglu gradient", DENSE, False),
    ("sums", DENSE, False),
    ("extremes", WGRAD, False),
    ("product", FORWARD, True),
    ("layer norm", FORWARD, False),
    ("head norm", FORWARD, True),
    ("row groups", DENSE, True),
    ("row groups", BATCHED, False),
    ("column statistics", DENSE, True),
    ("block scales", FORWARD, True),
    ("mxfp8", DENSE, False),
    ("mxfp4", FORWARD, False),
    ("nvfp4", DENSE, False),
    ("gated mxfp8", FORWARD, False),
    ("delayed fp8", DENSE, True),
    ("delayed fp8", FORWARD, False),
]


@pytest.mark.sampled(0.15)
@pytest.mark.parametrize(("name", "layout", "swap_ab"), CASES, ids=str)
def test_an_epilogue_on_tiles_that_overhang(name, layout, swap_ab):
    kernel = KERNELS["cute.hopper"]
    site = with_epilogue(site_of(*layout, m=72, n=320, k=72, groups=2), FUNCTIONS[name])
    assert kernel.declines(site, device()) is None
    configs = [c for c in kernel.space(site, device()) if c["swap_ab"] == swap_ab]
    if not ON_GPU:  # the model's time goes with the size of a tile
        least = min(c["block_m"] * c["block_n"] for c in configs)
        configs = [c for c in configs if c["block_m"] * c["block_n"] == least]
    load = load_of(site, [203, 37] if ON_GPU else [67, 5], tail=8 * site.ragged)
    for config in random.Random(name).sample(configs, 3 if ON_GPU else 1):
        assert fault_of(kernel, site, config, load) is None, config
