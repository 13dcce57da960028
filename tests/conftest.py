import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

from support import sampling

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor's pool is a process that imports torch, to compile Triton kernels for a GPU.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

STARTUP = str(Path(__file__).parent / "support/startup")
sys.path.append(STARTUP)  # which some processes pass to their children
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))


def pytest_collection():
    gc.disable()  # imports make many objects, and little garbage


def pytest_collection_modifyitems(config, items):
    if not (HAS_GPU or sampling.FULL) and (left_out := set(sampling.left_out(items))):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported
    gc.set_threshold(20_000)
    gc.enable()
    skip_compile_telemetry()


def skip_compile_telemetry():
    """Spare each `torch.compile` the records that nothing reads, which take a sixth of its time."""
    if "TORCH_TRACE" not in os.environ:
        # pytest listens to any logger that does not propagate, and torch then prints every graph.
        trace = logging.getLogger("torch.__trace")
        trace.handlers, trace.propagate = [], True
    if guards := sys.modules.get("torch._dynamo.guards"):
        guards.profile_guard_manager = lambda *_: 0.0  # it flushes the CPU's caches to time them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not (
        HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a GPU of compute capability 9.0")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("Triton is interpreted only where there is no GPU")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """No test reads the user's database or reaches the user's daemon."""
    for name in (
        "GEMMTUNE_URL",
        "GEMMTUNE_SNAPSHOT",
        "GEMMTUNE_DISABLE",
        "GEMMTUNE_TOKEN",
        "GEMMTUNE_TRUSTED_NETWORK",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GEMMTUNE_DB", f"sqlite:///{tmp_path / 'gemmtune.db'}")


@pytest.fixture(autouse=True)
def fresh_layer_plans():
    """A plan keeps the routing kernels of the `GEMMTUNE_KERNEL` under which it was made."""
    if plans := getattr(sys.modules.get("gemmtune.runtime.moe.plan"), "_plans", None):
        plans.clear()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """A file to copy, since the migrations take longer than most tests."""
    from gemmtune.db.store import Store

    path = tmp_path_factory.mktemp("empty") / "gemmtune.db"
    Store(f"sqlite:///{path}").close()
    return path


@pytest.fixture
def poisoned():
    from support.poison import poisoned_memory

    with poisoned_memory():
        yield


@pytest.fixture
def on_our_kernels(poisoned, monkeypatch):
    """A CPU runs Triton's interpreter in place of the library, which would hide our faults."""
    if not HAS_GPU:
        monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")


@pytest.fixture(autouse=True)
def poisoned_under_a_preferred_family(request):
    """`make test-triton` names a family."""
    if os.environ.get("GEMMTUNE_KERNEL"):
        request.getfixturevalue("poisoned")
