"""The kernels of a served layer compile for Hopper with the Triton that vLLM pins."""

import pytest

from gemmtune.core.target import H100
from gemmtune.integrations.serving.planning import served_tasks
from gemmtune.kernels import registry
from gemmtune.runtime import async_compile
from gemmtune.workloads.options import PlanOptions
from support.served_plan import config_of


@pytest.mark.parametrize("fp8", [None, "block"])
def test_the_first_gemm_compiles(fp8, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(tmp_path))
    config = config_of(2048, 768, 128, 8, fp8)
    task, _ = served_tasks(config, PlanOptions((128,), 2, 2), "vllm")
    site = task.problem.site
    builds = async_compile.builds_of(
        site, registry.default_candidate(site, 1024, H100, "triton"), H100
    )
    assert builds
    assert not async_compile.wait_for(builds, "this test")
