import gc
import os

import pytest
import torch

from support import sampling

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"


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
