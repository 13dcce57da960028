import pytest
import torch

from gemmtune.runtime import table
from support.mock_daemon import daemon  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_table(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNELS", "support.user_kernels")
    torch.manual_seed(0)
    table.clear()
    yield
    table.clear()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def device(request):
    return request.param


@pytest.fixture
def site_run(monkeypatch):
    """Calls a function, and returns the site and the rows that its kernel looked up."""

    def run(function, *arguments):
        asked, winner_for = [], table.winner_for
        table.clear()
        with monkeypatch.context() as patch:
            patch.setattr(table, "winner_for", lambda *a: asked.append(a[:2]) or winner_for(*a))
            function(*arguments)
        table.clear()
        (found,) = asked
        return found

    return run
