"""A server's replayed graphs report their loads, a daemon tunes on them, and the next start has
the winners. The daemon, its tuner and its database are real.
"""

import threading

import pytest
import torch

from gemmtune.core.problem import Problem
from gemmtune.daemon.http import server
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.service import Service
from gemmtune.db.store import Store
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.kernels.registry import kernel_named
from gemmtune.runtime import distributed, sampling, winners
from gemmtune.search.tuner import Tuner
from support.cuda_graphs import capture  # noqa: F401
from support.mock_daemon import eventually
from support.products import DEVICE, randn

TOKENS, ROWS = 16, 32
MADE_UP, REAL = [[4, 5]] * TOKENS, [[7, 0]] * 11 + [[1, 6]] * 3 + [[-1, -1]] * 2
REAL_SIZES = (0, 0, 3, 11)


@pytest.fixture
def service(tmp_path, monkeypatch):
    def open_tuner(store, on_trial):
        device, kernels = DEVICE.replace("cuda", "cuda:0"), [kernel_named("library.aten")]
        return Tuner(store, device, kernels=kernels, on_trial=on_trial)

    with (
        Store(f"sqlite:///{tmp_path}/daemon.db") as store,
        server.listen("127.0.0.1", 0, Access()) as listener,
        Service(store, open_tuner) as running,
    ):
        http = server.Server(running, frozenset(), Access())
        (thread := threading.Thread(target=http.run, args=([listener],))).start()
        monkeypatch.setenv("GEMMTUNE_URL", server.url_of(listener))
        monkeypatch.setattr(distributed, "_serves", True)
        try:
            yield running
        finally:
            winners.clear()
            http.should_exit = True
            thread.join()


def start_server(capture):  # noqa: F811
    """Start the second of two ranks as an engine does, with a graph for each layer."""
    winners.clear()
    places = torch.tensor([-1] * 4 + [0, 1, 2, 3], dtype=torch.int32, device=DEVICE)
    x, ids = randn(TOKENS, 32), torch.tensor(MADE_UP, dtype=torch.int32, device=DEVICE)
    layers = [
        Experts(randn(4, 32, 32), randn(4, 32, 16), expert_map=places, ep_size=2) for _ in range(3)
    ]
    steps = [lambda it=it: run_experts(it, x, ids, ids.float()) for it in layers]
    with sampling.warming_up():
        for step in steps:
            step()
        graphs = [capture(step) for step in steps]
        for graph in graphs:
            graph.replay()
    return ids, graphs, steps


def are_tuned():
    device = torch.device(DEVICE.replace("cuda", "cuda:0"))
    return [winners.choice_for(it.site, ROWS, device)[1] for it in winners.site_states()]


def test_the_next_start_has_winners_of_the_real_loads(capture, service):  # noqa: F811
    eventually(service.target)
    ids, graphs, _held = start_server(capture)
    problems = [Problem.at(state.site, ROWS) for state in winners.site_states()]
    ids.copy_(torch.tensor(REAL))
    for graph in graphs * 10:
        graph.replay()

    def tuned_on(problem):
        return {trial.load.sizes for trial in service.store.trials(problem, service.target())}

    for problem in problems:
        eventually(lambda it=problem: REAL_SIZES in tuned_on(it))
        eventually(lambda it=problem: service.store.winner(it, service.target()))
        assert (TOKENS, TOKENS, 0, 0) not in tuned_on(problem)
    assert are_tuned() == [False, False]  # its graphs keep their kernels
    start_server(capture)
    assert are_tuned() == [True, True]
