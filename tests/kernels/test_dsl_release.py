"""Each part of the CuTe kernels compiles with the DSL's installed release.

Releases differ in the Python that they can trace, so `make test-lowest` runs every case.
"""

import pytest

from gemmtune.core.dtypes import E4M3
from gemmtune.kernels.cute import space
from gemmtune.kernels.cute.binary import compile_to_files
from gemmtune.kernels.cute.gemv import binary as gemv
from gemmtune.kernels.cute.gemv.variant import Matrices, Variant
from gemmtune.kernels.cute.variant import variant_for
from gemmtune.kernels.library.fp8 import GROUP_SCALES
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.kernels.versions import why_no_cute
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import BUILT_IN
from support.kernels import site_of
from support.scaled import packed_site, scaled_site

pytestmark = pytest.mark.skipif(bool(why_no_cute()), reason="no CuTe DSL")

LAYER = layer_sites(BUILT_IN["qwen3-30b"], "bfloat16", backward=True)
GEMMS = {
    "dgrad": (LAYER["down dgrad"], {"gather": True, "cluster_m": 2, "pingpong": True}),
    "wgrad": (LAYER["gate_up wgrad"], {"gather": True, "cluster_n": 2}),
    "fp8": (scaled_site(top_k=2), {"gather": True, "swap_ab": False}),
    "fp8 wgrad": (site_of("ragged_k", dtype=E4M3, epilogue=GROUP_SCALES), {}),
    "mxfp4": (packed_site("k"), {}),
}


@pytest.mark.sampled(0, least=0)
@pytest.mark.parametrize("name", GEMMS)
def test_a_gemm_compiles(name, tmp_path):
    site, wanted = GEMMS[name]
    configs = [config for config in space.binaries(site) if wanted.items() <= config.items()]
    config = min(configs, key=lambda config: config["block_m"] * config["block_n"])
    assert compile_to_files(variant_for(site, config), tmp_path, "gemm")[1].startswith(b"\x7fELF")


@pytest.mark.sampled(0, least=0)
@pytest.mark.parametrize(
    "options",
    [{"graph": named_activation("swiglu", False, "bfloat16")}, {"routing_dtype": "float32"}],
    ids=["first", "second"],
)
def test_a_gemv_compiles(options):
    sizes = {"experts": 8, "top_k": 2, "id_bytes": 4, "warps": 4, "segments": 2, "blocks_per_sm": 2}
    weights = Matrices(256, 256, (256 * 256, 256))
    variant = Variant(weights, "bfloat16", "bfloat16", **sizes, **options)
    assert gemv.compiled(variant)[1].startswith(b"\x7fELF")
