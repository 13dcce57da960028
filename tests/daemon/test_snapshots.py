"""The snapshot commands, which must do the same through a daemon as on its database."""

import json
import sys

import pytest

from gemmtune.cli import block, main
from gemmtune.core import settings
from gemmtune.core import snapshot as files
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Winner
from gemmtune.core.target import CPU, Device
from gemmtune.core.wire import Blocked, LookupRequest, Query, to_data
from gemmtune.daemon import blocking, defaults
from gemmtune.db import snapshots
from gemmtune.kernels import registry
from support.stored import FAST, FASTER, GPU, LIBRARY, UPGRADED, served, site, winner


@pytest.fixture(params=["--url", "--db"])
def run(request, daemon, store, capsys):
    place = daemon.base_url if request.param == "--url" else f"sqlite:///{store.database.path}"

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), request.param, str(place), "--json"])
        out, err = capsys.readouterr()
        return err if ended.value.code else json.loads(out)

    return command


def test_a_rollback_counts_the_winners_that_an_upgrade_has_voided(run, store):
    store.promote(winner(FAST, target=UPGRADED))
    store.promote(winner(LIBRARY, n=8, target=UPGRADED))
    run("snapshot", "create", "other-triton")
    store.promote(winner(FASTER))
    done = run("snapshot", "rollback", "other-triton")
    assert (done["kept"], done["stale"]) == (2, 1)


def test_the_command_says_so_in_words(store, capsys):
    store.promote(winner(FAST, target=UPGRADED))
    snapshots.create(store.database, "other-triton")
    store.promote(winner(FASTER))
    with pytest.raises(SystemExit):
        main(["snapshot", "rollback", "other-triton", "--db", f"sqlite:///{store.database.path}"])
    assert "1 are from before an upgrade" in capsys.readouterr().out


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
    assert run("snapshot", "export", "v1", f"{tmp_path}/new/")["file"] == f"{tmp_path}/new/v1.json"
    assert run("snapshot", "import", tmp_path / "file", "--name", "copy")["digest"] == digest
    assert {entry["name"] for entry in run("snapshot", "list")} == {"v1", "copy"}
    assert run("snapshot", "rollback", "copy")["withdrawn"] == 2
    assert (served(store), run("snapshot", "diff", "v1")) == (FAST, [])
    assert "rolled back" in daemon.lookup(GPU, site(8), 64, queue=False)["reason"]
    blocked = run("block", 1)
    assert (blocked["retraction"], {*blocked["snapshots"]}) == ("blocked by hand", {"v1", "copy"})
    assert served(store) is None


@pytest.mark.parametrize(("name", "cause"), [("none", "no snapshot"), ("../up", "cannot name")])
def test_a_bad_name_is_one_line(run, name, cause):
    for command in ("export", "rollback"):
        assert cause in run("snapshot", command, name)


def test_a_snapshot_whose_local_copy_fails_says_that_it_is_stored(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(settings, "snapshot_directory", lambda url: tmp_path / "file" / "under")
    assert "stored all the same" in run("snapshot", "create", "v1")
    assert [entry["name"] for entry in run("snapshot", "list")] == ["v1"]


def test_a_mistyped_database_gives_no_empty_snapshot(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["snapshot", "create", "v1", "--db", f"sqlite:///{tmp_path}/typo.db"])
    assert "there is no database" in capsys.readouterr().err
    assert not list(tmp_path.glob("typo*"))


@pytest.mark.parametrize(
    "command",
    [
        "snapshot create v2 --db {url}",
        "snapshot import {folder}/v1.json --name v2 --db {url}",
        "snapshot rollback v1 --db {url}",
        "block 1 --db {url}",
        "cancel 1 --db {url}",
        "copy-db {url} sqlite:///{folder}/copy.db",
    ],
)
def test_no_command_writes_to_a_database_with_a_damaged_page(store, tmp_path, capsys, command):
    store.promote(winner())
    files.write(snapshot := snapshots.capture(store.database, "v1"), tmp_path / "v1.json")
    snapshots.add(store.database, snapshot)
    with store.database.read() as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'rechecks'"
        start = 4096 * (connection.exec_driver_sql(query).scalar() - 1)
    store.close()
    damaged = bytearray((path := store.database.path).read_bytes())
    damaged[start : start + 8] = b"\xff" * 8
    path.write_bytes(damaged)
    with pytest.raises(SystemExit, match="2"):
        main(command.format(url=f"sqlite:///{path}", folder=tmp_path).split())
    assert f"{path} is damaged" in capsys.readouterr().err
    assert path.read_bytes() == damaged
    assert not (tmp_path / "copy.db").exists()


def test_a_damaged_upload_is_refused(daemon, store):
    store.promote(winner())
    content = daemon.get("/v1/snapshot").content
    for damaged in (content[:-9], content.replace(b"128", b"256"), b"[]", b"\xff"):
        assert daemon.put("/v1/snapshots/a", content=damaged).status_code == 422
    assert daemon.get("/v1/snapshots").json() == []


@pytest.fixture
def on_the_cpu(tuner, monkeypatch):
    tuner.target = registry.target_for(CPU)
    monkeypatch.setattr(block, "local_target", lambda device: tuner.target)
    monkeypatch.setattr(defaults, "_interprets_triton", lambda: True)  # on a GPU's host too
    return tuner.target


def test_what_really_runs_at_a_problem_can_be_blocked(on_the_cpu, run, store):
    dense = Site("dense", "float32", None, 64, 64)
    lent = registry.default_candidate(dense, 64, CPU, "triton")
    store.promote(Winner(Problem(dense, 64), on_the_cpu, lent, 1.0))
    run("snapshot", "create", "v1")
    at_48 = "block", "--problem", Problem(dense, 64).key[:8], "--rows", 40
    borrowed, default = run(*at_48), run(*at_48)
    assert (borrowed["candidate"], borrowed["snapshots"]) == (to_data(lent), ["v1"])
    assert (default["candidate"], default["snapshots"]) == (to_data(LIBRARY), [])
    named = run("block", "--problem", dense.key, "--rows", 8, "--config", lent.describe())
    assert named["candidate"] == to_data(lent)
    answer = store.lookup(LookupRequest(on_the_cpu, (Query(dense, 64),))).answers[0]
    assert answer.hit
    assert answer.blocked == (Blocked(8, lent), Blocked(48, lent), Blocked(48, LIBRARY))
    for arguments, cause in [
        (("--problem", dense.key), "names 3 problems"),
        (("--problem", "ffffffff"), "no key starts with"),
        ((*at_48[1:], "--config", f"{lent.kernel} block_m=7"), "is no config of"),
        ((1, "--rows", 8), "either a winner's id"),
        ((), "either a winner's id"),
        ((1, "--reason", ""), "0 characters"),
    ]:
        assert cause in run("block", *arguments)


def test_snapshots_that_differ_only_in_blocks_are_not_the_same(run, store, tmp_path, capsys):
    store.promote(winner(FAST))
    run("snapshot", "create", "a")
    store.block(winner(FASTER), "wrong")
    run("snapshot", "create", "b")
    for name in "ab":
        run("snapshot", "export", name, tmp_path / name)
    assert "holds something else" in run("snapshot", "export", "b", tmp_path / "a")
    files.path_of("a", f"sqlite:///{store.database.path}").unlink(missing_ok=True)
    files.path_of("a").unlink(missing_ok=True)
    assert "never changes" in run("snapshot", "import", tmp_path / "b", "--name", "a")
    assert run("snapshot", "import", tmp_path / "b")["name"] == "b"
    for sides, only in [(("a",), "after"), (("b", "a"), "before")]:
        (change,) = run("snapshot", "diff", *sides)
        assert (change["block"]["candidate"], change["only"]) == (to_data(FASTER), only)
    assert run("snapshot", "diff", "b") == []
    with pytest.raises(SystemExit):
        main(["snapshot", "diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert FASTER.kernel in capsys.readouterr().out


def test_a_blocked_default_names_the_snapshots_that_fall_back_on_it(on_the_cpu, run, store):
    dense = Site("dense", "float32", None, 64, 64)
    lent = registry.default_candidate(dense, 64, CPU, "triton")
    run("snapshot", "create", "empty")
    store.promote(Winner(Problem(dense, 64), on_the_cpu, lent, 1.0))
    run("snapshot", "create", "lends")
    at_48 = "block", "--problem", dense.key, "--rows", 48
    assert "lends" in run(*at_48)["snapshots"]
    run("snapshot", "create", "cannot-lend")
    default = run(*at_48)
    assert default["candidate"] == to_data(LIBRARY)
    assert {*default["snapshots"]} == {"empty", "cannot-lend"}
    run("snapshot", "create", "knows")
    assert "knows" not in run(*at_48, "--config", LIBRARY.describe())["snapshots"]


@pytest.mark.parametrize("has_kernels", [True, False], ids=["here", "in a child"])
def test_the_last_kernel_of_a_problem_cannot_be_blocked(store, monkeypatch, has_kernels):
    target = registry.target_for(Device("Tesla T4", 75, 40))
    problem = Problem(Site("dense", "float16", None, 64, 64), 64)
    store.promote(last := Winner(problem, target, LIBRARY, 1.0))
    if not has_kernels:
        monkeypatch.delitem(sys.modules, registry.__name__)
    with pytest.raises(InputError, match=r"last kernel that takes .* on Tesla T4"):
        blocking.block_winner(store, 1, "wrong")
    assert (store.winner(problem, target), registry.__name__ in sys.modules) == (last, has_kernels)


def test_without_tritons_interpreter_the_library_is_the_cpus_last_kernel(store, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    problem = Problem(Site("dense", "float32", None, 64, 64), 64)
    with pytest.raises(InputError, match="last kernel"):
        blocking.block_config(store, files.Block(problem, registry.target_for(CPU), LIBRARY), "no")
