import pytest
import torch

from gemmtune.runtime import winners
from support.mock_daemon import daemon  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_table(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNELS", "support.user_kernels")
    torch.manual_seed(0)
    winners.clear()
    yield
    winners.clear()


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
        asked, winner_for = [], winners.winner_for
        winners.clear()
        with monkeypatch.context() as patch:
            patch.setattr(winners, "winner_for", lambda *a: asked.append(a[:2]) or winner_for(*a))
            function(*arguments)
        winners.clear()
        (found,) = asked
        return found

    return run
