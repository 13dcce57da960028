import os

import pytest

from gemmtune.integrations.serving import guard
from support.checkpoints import OFFLINE
from support.sglang_layers import join, load_engine


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """SGLang's kernel module, in a process that is the only rank of a server with the plugin on."""
    folder = tmp_path_factory.mktemp("sglang")
    os.environ.update(OFFLINE, SGLANG_CACHE_DIR=str(folder), GEMMTUNE_SERVING="1")
    kernels = load_engine()
    join(folder / "store")
    return kernels


@pytest.fixture(autouse=True)
def fresh_verdicts(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "library")  # or only Hopper would run our layer
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "_said", set())


@pytest.fixture
def stock_calls(engine, monkeypatch):
    """The token counts with which SGLang has launched its own kernels."""
    calls, sequence = [], engine._fused_moe_kernel_sequence

    def counted(x, *args, **kwargs):
        calls.append(len(x))
        return sequence(x, *args, **kwargs)

    monkeypatch.setattr(engine, "_fused_moe_kernel_sequence", counted)
    return calls
