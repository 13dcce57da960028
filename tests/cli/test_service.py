"""`serve`'s settings and logs, and the commands that manage a store."""

import configparser
import contextlib
import json
import logging
import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from gemmtune import cli
from gemmtune.core import snapshot
from gemmtune.core.target import Device, Target
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.daemon import logs, reports
from gemmtune.daemon.fleet.device_workers import WorkerState
from gemmtune.daemon.http import server
from gemmtune.db.queue import NewJob, Queue
from gemmtune.db.store import Store
from support.stored import FAST, FASTER, GPU, served, site, task, winner

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store():
    with Store(os.environ["GEMMTUNE_DB"]) as opened:
        yield opened


@pytest.fixture
def serve(gemmtune, monkeypatch):
    """Runs `serve` up to where it would listen, and returns what it has by then."""
    seen = SimpleNamespace()

    def listen(host, port, access):
        seen.port, seen.access = port, access
        return contextlib.nullcontext()

    def run(*flags):
        ran = gemmtune("serve", *flags)
        assert ran.code == 0, ran.err
        return seen

    monkeypatch.setattr(server, "listen", listen)
    monkeypatch.setattr(server, "serve", lambda it, *_: setattr(seen, "policy", it.policy))
    monkeypatch.setattr(logs, "configure", lambda as_json: setattr(seen, "json_log", as_json))
    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_outrank_the_environment_and_that_the_file(serve, tmp_path, monkeypatch, encoding):
    text = 'port = 1\r\nkeep-days = 1\r\nrecheck_days = 1\r\nserve = "validated"\r\n'
    text += 'workload = [{ workload = "cp", docs = [4, 12] }]\r\n'
    (path := tmp_path / "settings.toml").write_bytes(text.encode(encoding))
    monkeypatch.setenv("GEMMTUNE_SERVE_PORT", "2")
    monkeypatch.setenv("GEMMTUNE_SERVE_KEEP_DAYS", "2")
    seen = serve("--port", "3", "--config", path)
    assert (seen.port, seen.policy.keep_s, seen.policy.recheck_every_s) == (3, 2 * 86400, 86400)
    assert seen.policy.validated_only
    assert seen.policy.workloads == ({"workload": "cp", "docs": [4, 12]},)


def test_settings_may_be_pasted_with_their_fence_or_typed_in_full_width(serve, tmp_path):
    full_width = "".join(chr(ord(letter) + 0xFEE0) for letter in "validated")
    (path := tmp_path / "settings.toml").write_text(f'```toml\nserve = "{full_width}"\n```\n')
    assert serve("--config", path).policy.validated_only


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot = 1", "port"),
        ("port = 70000", "port in"),
        ("port = [1, 2]", "several values"),
        ("[serve]\nport = 1", "no [header]"),
        ("log_format=json", 'log_format = "json"'),
        ("port 1", "not TOML"),
        ('serve = "some"', "validated"),
        ("keep_days = nan", "keep_days in"),
        ('workload = ["moo"]', "moe"),
        ('tls_key = "key.pem"', "--tls-cert"),
        ('ray = "auto"\nvalidate_winners = true', "--ray"),
    ],
)
def test_a_bad_setting_is_one_line(gemmtune, serve, tmp_path, text, cause):
    (path := tmp_path / "settings.toml").write_text(text)
    ran = gemmtune("serve", "--config", path)
    assert (ran.code, cause in ran.err, ran.err.count("\n")) == (2, True, 1), ran.err
    assert not (tmp_path / "gemmtune.db").exists()


def test_the_units_command_and_its_settings_work(serve):
    unit = configparser.ConfigParser()
    unit.read(ROOT / "deploy/gemmtune.service")
    _, command, flag, path = shlex.split(unit["Service"]["ExecStart"])
    assert command == "serve"
    assert serve(flag, ROOT / "deploy" / Path(path).name).json_log


@pytest.mark.parametrize("as_json", [False, True])
def test_a_log_record_is_one_line_whatever_its_text(as_json):
    record = logging.makeLogRecord({"msg": "a\nb\x1b", "levelname": "INFO", "event": 'x"\n'})
    line = logs._Formatter(as_json).format(record)
    assert line.isprintable()
    if as_json:
        assert json.loads(line).items() >= {"message": "a\nb\x1b", "event": 'x"\n'}.items()
    else:
        assert line.endswith(r'INFO a\nb\x1b event="x\"\n"')


def test_status_says_why_a_worker_is_paused_and_cute_is_absent(gemmtune, store, monkeypatch):
    monkeypatch.setattr(reports, "why_no_cute", lambda: "it is not installed")
    assert "No cute kernels: it is not installed" in gemmtune("status").out
    monkeypatch.setattr(reports, "why_no_cute", lambda: None)
    assert "cute" not in gemmtune("status").out
    paused = WorkerState("cuda:0", "paused", "another process is using the GPU", (GPU,))
    report = reports.status(store, GPU, (paused,))
    monkeypatch.setattr(reports, "status", lambda store: report)
    out = gemmtune("status").out
    assert "Worker cuda:0: paused (another process is using the GPU)" in out
    assert "No cute kernels: a worker's environment lacks CuTe DSL" in out


@pytest.mark.parametrize(
    ("arch", "absent"), [(90, {}), (80, {"cute": "they need a Hopper GPU, not X"})]
)
def test_status_says_that_cute_needs_hopper(store, arch, absent):
    target = Target(Device("X", arch), {"cute": {}})
    worker = WorkerState("cuda:0", "idle", None, (target,))
    assert reports.status(store, target, (worker,)).absent == absent


def test_a_pinned_name_ignores_later_promotions(gemmtune, store, monkeypatch):
    store.promote(winner(FAST))
    assert gemmtune("snapshot", "create", "v1").code == 0
    store.promote(winner(FASTER))
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", "v1")
    (answer,) = snapshot.pinned().lookup(LookupRequest(GPU, (Query(site(), 64),))).answers
    assert answer.winners[0].candidate == FAST


def test_a_snapshot_moves_to_another_database(gemmtune, store, tmp_path):
    store.promote(winner(FAST))
    gemmtune("snapshot", "create", "v1")
    gemmtune("snapshot", "export", "v1", path := tmp_path / "v1.json")
    there = ("--db", f"sqlite:///{tmp_path}/other.db")
    assert gemmtune("snapshot", "import", path, *there).code == 0
    with Store(there[1]) as other:
        assert served(other) is None
        assert "1 restored" in gemmtune("snapshot", "rollback", "v1", *there).out
        assert served(other) == FAST

    path.write_bytes(damaged := path.read_bytes().replace(b"128", b"256"))
    for command in (("import", path, "--name", "v2"), ("export", "v1", path), ("diff", path)):
        ran = gemmtune("snapshot", *command)
        assert (ran.code, ran.err.count("\n"), path.read_bytes()) == (2, 1, damaged)


def test_cancel_block_and_copy(gemmtune, store, tmp_path):
    Queue(store.database).submit(NewJob("job", "request", GPU, (task(),), 1.0))
    for candidate in (FAST, FASTER):
        store.promote(winner(candidate))
    assert gemmtune("cancel", 1, "--json").json()["state"] == "cancelled"
    assert gemmtune("block", 2, "--reason", "'; --", "--json").json()["retraction"] == "'; --"
    urls = os.environ["GEMMTUNE_DB"], f"sqlite:///{tmp_path}/copy.db"
    assert gemmtune("copy-db", *urls, "--json").json()["winners"] == 2
    with Store(urls[1]) as copy:
        assert served(copy) == FAST
    for command in (("cancel", 9), ("block", 9), ("copy-db", *urls)):
        ran = gemmtune(*command)
        assert (ran.code, ran.err.count("\n")) == (2, 1)


def test_the_manual_names_every_command_and_each_of_serves_flags():
    root, manual = typer.main.get_command(cli.app), (ROOT / "docs/cli.md").read_text()
    names = [
        f"{name} {inner}".strip()
        for name, command in root.commands.items()
        for inner in getattr(command, "commands", [""])
    ]
    assert [name for name in names if f"`{name}" not in manual] == []
    flags = [option.opts[0] for option in root.commands["serve"].params]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


def test_a_database_that_is_damaged_inside_is_refused_and_untouched(gemmtune, serve, tmp_path):
    path = tmp_path / "damaged.db"
    with Store(f"sqlite:///{path}") as store, store.database.read() as connection:
        root = "SELECT rootpage FROM sqlite_master WHERE name = 'winners'"
        page = connection.exec_driver_sql(root).scalar_one()
    content = bytearray(path.read_bytes())
    content[(page - 1) * 4096 : page * 4096] = b"\xff" * 4096
    path.write_bytes(content)
    for command in (["serve"], ["tune", "mixtral"]):
        ran = gemmtune(*command, "--db", f"sqlite:///{path}")
        assert (ran.code, path.read_bytes()) == (2, content)
        assert "restore it" in ran.err


def test_settings_take_any_case_and_the_home_folder(gemmtune, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "settings.toml").write_text('log_format = "JSON"\ntls_cert = "~/cert.pem"')
    assert f"certificate {tmp_path}/cert.pem" in gemmtune("serve", "--config", str(path)).err


def test_the_network_is_trusted_only_when_the_operator_says_so(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_TRUSTED_NETWORK", raising=False)
    (path := tmp_path / "settings.toml").write_text("trusted_network = true")
    assert not serve().access.trusted_network
    assert serve("--trusted-network").access.trusted_network
    assert serve("--config", path).access.trusted_network
    for text, trusted in (("0", False), ("1", True)):
        monkeypatch.setenv("GEMMTUNE_TRUSTED_NETWORK", text)
        assert serve("--config", path).access.trusted_network == trusted


def test_precompile_refuses_a_cache_that_no_job_would_load(gemmtune, store, tmp_path, monkeypatch):
    store.promote(winner(FAST))
    gemmtune("snapshot", "create", "v1")
    (cache := tmp_path / "cache").mkdir()
    cache.chmod(0o777)
    monkeypatch.setenv("GEMMTUNE_CACHE", str(cache))
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", "")  # the command sets it
    ran = gemmtune("precompile", "v1")
    assert (ran.code, "other users can write" in ran.err, [*cache.iterdir()]) == (2, True, [])
