"""What users stored with the release at 1906c58 still opens, and has the same keys.

That release made the files in this folder on a CPU: a database with one tuned problem, a snapshot
of it, and a record of a job's sites. Never make them again with newer code.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import gemmtune
from gemmtune.core import snapshot
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate
from gemmtune.core.target import H100, Target
from gemmtune.core.wire import Observation, from_data, to_data
from gemmtune.db import snapshots, stale_winners
from gemmtune.db.store import Store
from gemmtune.runtime import winners
from gemmtune.search.tuner import Tuner

FOLDER = Path(__file__).parent
RECORD = json.loads((FOLDER / "sites.json").read_text())["sites"]
PLAIN = Site("ragged_m", "bfloat16", None, 32, 32, groups=4)
DIGEST = "efaaf33ae4d438315be4163e"
SITE_KEYS = {
    "plain": "d979c60bc7774916efb31aec",
    "with an epilogue": "4c78330c5359f3833880cdb6",
    "a user's": "b4946f938a27e5c82838429d",
    "gathering": "036aac71060bc769bc0f06f7",
    "the layer's second": "eb4e73241f11c3bb38f29326",
}


@pytest.fixture
def store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FOLDER / "database.sql").read_text())
    with Store(f"sqlite:///{tmp_path}/old.db") as opened:
        yield opened


def test_the_record_opens_whole_and_its_sites_keep_their_keys():
    observations = from_data(list[Observation], RECORD)
    assert [seen.site.key for seen in observations] == list(SITE_KEYS.values())
    assert [to_data(seen) for seen in observations] == RECORD


def test_the_other_keys():
    target = Target(H100, {"triton": {"triton": "3.6.0"}})
    candidate = Candidate("triton.tma", {"block_m": 128, "swap_ab": False})
    assert Problem(PLAIN, 24).key == "e03ee8f995f6352307565b74"
    assert Load(24, (4, 0, 16, 4)).key == "1518e75b3c456a615ef3ffd9"
    assert candidate.key == "20c92759bba0cc91f74901c7"
    assert target.key == "6a1b6b85be02f3c879701166"
    assert target.family_key("triton") == "1452c281ffe6a25ad08ee1fc"


def test_the_snapshot_opens_whole_from_its_file_and_from_the_database(store):
    opened = snapshot.read(FOLDER / "snapshot.json")
    assert opened.digest == DIGEST
    assert snapshot.encode(opened) == (FOLDER / "snapshot.json").read_bytes()
    assert snapshots.capture(store.database, "monday").digest == DIGEST


def test_a_new_field_with_a_default_changes_no_key_and_no_digest(tmp_path):
    core = shutil.copytree(Path(snapshot.__file__).parent, tmp_path / "gemmtune" / "core")
    core.with_name("__init__.py").touch()
    for path in core.glob("*.py"):
        text = path.read_text()
        path.write_text(
            text.replace("    FORMAT_1_FIELDS =", "    new: int = 0\n    FORMAT_1_FIELDS =")
        )
    program = f"""
import dataclasses, json, pathlib
from gemmtune.core import snapshot, wire
sites = [seen.site for seen in wire.from_data(list[wire.Observation], json.loads(input()))]
used = dataclasses.replace(sites[0], new=1)
digest = snapshot.read(pathlib.Path({str(FOLDER / "snapshot.json")!r})).digest
print(json.dumps([digest, [s.key for s in sites], [*map(wire.to_data, [used, *sites])]]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], input=json.dumps(RECORD), text=True, cwd=tmp_path
    )
    digest, keys, (used, *written) = json.loads(printed)
    assert (digest, keys) == (DIGEST, list(SITE_KEYS.values()))
    assert written == [seen["site"] for seen in RECORD]
    with pytest.raises(InputError, match="new: unknown field"):
        from_data(Site, used)


def test_its_winner_is_checked_again_and_not_searched_for(store):
    trials = []
    with Tuner(store, "cpu", on_trial=trials.append) as tuner:
        (problem,) = stale_winners.stale(store.database, tuner.target, 10)
        earlier = store.earlier_winner(problem, tuner.target)
        assert len(store.trials(problem, earlier.target)) == 4
        result = tuner.tune(Task(problem, (Load(24, (7, 7, 6, 4)),)), 300)
    assert result.winner == store.winner(problem, tuner.target)
    assert result.winner.candidate == earlier.candidate
    assert len({trial.candidate for trial in trials}) == 2  # it, and the default beside it
    assert stale_winners.stale(store.database, tuner.target, 10) == []


def test_a_job_that_is_pinned_to_its_snapshot_is_told_what_to_do(monkeypatch, caplog):
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", str(FOLDER / "snapshot.json"))
    x, w = torch.ones(24, 32).bfloat16(), torch.ones(4, 32, 32).bfloat16()
    winners.clear()
    try:
        assert (gemmtune.grouped_mm(x, w.mT, torch.tensor([6, 12, 18, 24]).int()) == 32).all()
    finally:
        winners.clear()
    (warning,) = caplog.messages
    assert "the library family changed with the version of gemmtune" in warning
    assert "gemmtune snapshot create" in warning
