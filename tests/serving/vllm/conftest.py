import os

import pytest
import torch

from gemmtune.integrations.serving import comparison, guard
from gemmtune.runtime import winners
from support import vllm_layers


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """vLLM is loaded, with the plugin on, but has no process group yet."""
    os.environ.update(vllm_layers.ENVIRONMENT, VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("vllm")))
    torch.set_num_threads(1)  # ranks are forked from this process
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMTUNE_SERVING", "1")
        vllm_layers.load_engine()


@pytest.fixture(scope="module")
def only_rank(engine, tmp_path_factory):
    from vllm import distributed

    vllm_layers.join(tmp_path_factory.mktemp("ranks") / "store")
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def new_server(engine, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "library")  # a CPU is served only if a family is named
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "_said", set())
    monkeypatch.setattr(comparison, "TOKENS", vllm_layers.COMPARED)
    winners.clear()
    vllm_layers.stock_calls.clear()
