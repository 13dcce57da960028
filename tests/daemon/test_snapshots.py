"""The snapshot commands, which must do the same through a daemon as on its database."""

import json

import pytest

from gemmtune.cli import main
from support.stored import FAST, FASTER, GPU, served, site, winner


@pytest.fixture(params=["--url", "--db"])
def run(request, daemon, store, capsys):
    place = daemon.base_url if request.param == "--url" else f"sqlite:///{store.database.path}"

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), request.param, str(place), "--json"])
        out, err = capsys.readouterr()
        return err if ended.value.code else json.loads(out)

    return command


def test_create_diff_export_import_and_roll_back(run, daemon, store, tmp_path):
    store.promote(winner(FAST))
    digest = run("snapshot", "create", "v1")["digest"]
    store.promote(winner(FASTER))
    store.promote(winner(FASTER, n=8))
    assert daemon.lookup(GPU, site(8), 64)["hit"]
    assert "never changes" in run("snapshot", "create", "v1")
    changes = run("snapshot", "diff", "v1")
    assert [bool(change["before"]) for change in changes] == [True, False]

    run("snapshot", "export", "v1", tmp_path / "file")
    assert run("snapshot", "import", tmp_path / "file", "--name", "copy")["digest"] == digest
    assert {entry["name"] for entry in run("snapshot", "list")} == {"v1", "copy"}
    assert run("snapshot", "rollback", "copy")["withdrawn"] == 2
    assert (served(store), run("snapshot", "diff", "v1")) == (FAST, [])
    assert "rolled back" in daemon.lookup(GPU, site(8), 64, queue=False)["reason"]
    assert run("block", 1)["retraction"] == "blocked by hand"
    assert served(store) is None


@pytest.mark.parametrize(("name", "cause"), [("none", "no snapshot"), ("../up", "cannot name")])
def test_a_bad_name_is_one_line(run, name, cause):
    for command in ("export", "rollback"):
        assert cause in run("snapshot", command, name)


def test_a_damaged_upload_is_refused(daemon, store):
    store.promote(winner())
    content = daemon.get("/v1/snapshot").content
    for damaged in (content[:-9], content.replace(b"128", b"256"), b"[]", b"\xff"):
        assert daemon.put("/v1/snapshots/a", content=damaged).status_code == 422
    assert daemon.get("/v1/snapshots").json() == []
