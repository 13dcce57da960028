"""The benchmark at a small size. Its times are too noisy to judge on a shared machine."""

import pytest

from service import benchmark


@pytest.mark.system
def test_512_clients_are_answered_while_it_tunes_and_one_miss_makes_one_job(monkeypatch):
    monkeypatch.setattr(benchmark, "SETTLE_S", 0.1)
    monkeypatch.setattr(benchmark, "AFTER_ROLLBACK", 10)
    (figures,) = benchmark.measure(
        sizes=[2048], lookups=60, clients=512, soak_s=4, rollbacks={"all": 1.0}
    )
    assert figures["one_job"]["answered"] == figures["many_jobs"]["answered"] == 512
    assert figures["one_job"]["jobs"] == 1
    assert figures["tuning"]
    assert figures["rollbacks"]["all"]["undo"]["withdrawn"] >= 2048
    _, middle, last = figures["soak"]["memory_mib_by_third"]
    assert last <= benchmark.SOAK_GROWTH * middle
