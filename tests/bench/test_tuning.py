import json

import pytest

from gemmtune.bench import tuning
from gemmtune.db.store import Store
from gemmtune.kernels.registry import default_candidate


def test_a_default_is_compared_with_the_winner_in_their_final_test(tmp_path):
    source = tmp_path / "problem.json"
    source.write_text(json.dumps({"op": "mm", "m": "u0", "n": 16, "k": 16}))
    figures = tuning.tune_in(tmp_path, str(source), "4,16", backward=False)

    expected = []
    with Store(f"sqlite:///{tmp_path / 'winners.db'}") as store:
        for winner in store.recent_winners():
            problem, target = winner.problem, winner.target
            final = [trial for trial in store.trials(problem, target) if trial.phase == "final"]
            times_us = {trial.candidate: trial.time_us for trial in final}
            default = default_candidate(problem.site, problem.bucket, target.device)
            expected.append(times_us[default] / times_us[winner.candidate])
    assert figures["problems"] == len(expected) == 2
    assert figures["at_shipped_sites"] == 0
    assert sorted(figures["by_problem"].values()) == pytest.approx(sorted(expected))
