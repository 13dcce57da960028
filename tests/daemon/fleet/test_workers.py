"""Real worker processes, a real queue and a scripted tuner."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from gemmtune.core.errors import InputError, StoreError
from gemmtune.daemon.fleet import device_workers, messages, transport, worker_client
from gemmtune.daemon.fleet.fleet import on_this_machine
from gemmtune.daemon.job_request import read_request
from gemmtune.daemon.service import Service


def problems(count):
    shapes = [{"op": "mm", "m": 64, "n": 64 * (i + 1), "k": 64} for i in range(count)]
    return {"problems": shapes, "budget": 600}


@pytest.fixture
def fleet(store, script, until):
    @contextlib.contextmanager
    def run(devices="cuda:0", versions="1"):
        fleet = on_this_machine(devices, None, [script.python(v) for v in versions])
        with Service(store, fleet) as service:
            service.submit_problems = lambda n: service.submit(
                read_request(problems(n)), until(service.target)
            )

            def lookup(request):
                reply, queued, _ = service.hand_over_misses(request, service.read(request))
                return (queued.result() if queued else reply).response()

            service.lookup = lookup
            service.ended = lambda job: until(
                lambda: (seen := service.job(job)).state in ("done", "failed") and seen
            )
            yield service

    return run


def test_each_gpu_tunes_in_its_own_process_at_the_same_time(fleet, script, until):
    script.set("hold")
    with fleet("cuda:0,cuda:1") as service:
        job = service.submit_problems(5)
        until(lambda: len(script.events("tune")) == 2)
        assert [(w.name, w.state) for w in service.workers()] == [
            ("cuda:0", "tuning"),
            ("cuda:1", "tuning"),
        ]
        script.clear("hold")
        assert [(r.state, r.trials) for r in service.ended(job.id).results] == [("done", 1)] * 5
    pids = {event["pid"] for event in script.events("tune")}
    assert len(pids - {os.getpid()}) == 2
    assert not any(map(script.running, pids))


def test_a_busy_gpu_pauses_and_hands_its_task_on(fleet, script, until, caplog):
    script.set("hold")
    script.set("busy-cuda:1")
    with fleet("cuda:0,cuda:1") as service:
        job = service.submit_problems(1)
        until(lambda: script.events("tune"))
        script.set("busy-cuda:0")
        until(lambda: [w.state for w in service.workers()] == ["paused", "paused"])
        assert service.workers()[0].reason == "another process is using the GPU (pid 7)"
        until(lambda: service.job(job.id).results[0].state == "queued")
        script.clear("hold")
        script.clear("busy-cuda:1")
        assert service.ended(job.id).state == "done"
    assert [event["device"] for event in script.events("tune")] == ["cuda:0", "cuda:1"]
    paused = {r.worker for r in caplog.records if vars(r).get("event") == "worker_paused"}
    assert paused == {"cuda:0", "cuda:1"}


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_worker_is_replaced(fleet, script, until, monkeypatch, blow):
    script.set("hold")
    with fleet() as service:
        job = service.submit_problems(1)
        (first,) = until(lambda: script.events("tune"))
        monkeypatch.setattr(transport, "EXIT_WAIT_S", 1)
        os.kill(first["pid"], blow)
        script.clear("hold")
        with monkeypatch.context() as impatient:
            impatient.setattr(worker_client, "SILENCE_S", 1)
            until(lambda: not script.running(first["pid"]))
        (result,) = service.ended(job.id).results
        assert service.workers()[0].losses >= 1
    assert result.winner.candidate.config["n"] >= 1  # it found the first worker's trial


def test_a_problem_that_kills_every_worker_fails_alone(fleet, script, monkeypatch):
    monkeypatch.setattr(device_workers, "MAX_LOSSES", 3)
    script.set("deadly")
    with fleet() as service:
        (result,) = service.ended(service.submit_problems(1).id).results
        assert result.error == "3 workers were lost on it; the last time, the worker ended (Killed)"
        script.clear("deadly")
        assert service.ended(service.submit_problems(1).id).state == "done"


def test_stopping_puts_the_task_back(fleet, script, until):
    script.set("hold")
    with fleet() as service:
        job = service.submit_problems(1)
        until(lambda: script.events("tune"))
    assert [(r.state, r.trials) for r in service.job(job.id).results] == [("queued", 1)]


def test_a_database_error_reaches_the_worker_and_the_task_is_kept(fleet, store, script, until):
    def refuse_once(trial):
        del store.add_trial
        raise StoreError("the disk is full")

    store.add_trial = refuse_once
    with fleet() as service:
        assert service.ended(service.submit_problems(1).id).state == "done"
    assert "add_trial" not in vars(store)
    assert len(script.events("open")) == 1


def test_misses_and_jobs_go_to_their_gpu_model(fleet, script, until):
    with fleet("cuda:0,cuda:7") as service:
        early = [service.lookup(script.request(model)).answers[0].job for model in "BC"]
        assert service.ended(early[0]).state == "done"
        assert service.job(early[1]).state == "cancelled"
        assert [event["device"] for event in script.events("tune")] == ["cuda:7"]
        assert "not for C" in service.lookup(script.request("C")).answers[0].reason
        missed = service.lookup(script.request("A")).answers[0]
        assert not missed.hit
        assert service.ended(missed.job).device == "A"

        job = service.submit_problems(1)
        assert [service.ended(job.id + i).device for i in (0, 1)] == ["A", "B"]


def test_environments_take_turns_on_a_gpu_and_each_is_served(fleet, script, until):
    with fleet(versions="12") as service:
        until(service.target)
        job = service.ended(service.lookup(script.request(version="2")).answers[0].job)
        answers = [service.lookup(script.request(version=v)).answers[0] for v in "123"]
    assert [answer.hit for answer in answers] == [True, True, False]
    assert "cannot tune for the client" in answers[2].reason
    turns = [(e["event"], e["version"]) for e in script.events("tune", "release")]
    assert turns == [("tune", "1"), ("release", "1"), ("tune", "2")]
    assert sum(event["budget_s"] for event in script.events("tune")) == job.budget_s


def test_one_missing_gpu_ends_the_daemon(fleet, until):
    with fleet("cuda:0,cuda:99") as service, pytest.raises(InputError, match="has 2 CUDA GPUs"):
        until(service.target)


def test_an_interpreter_without_gemmtune_is_named(store, until):
    fleet = on_this_machine("cpu", None, ["/bin/false"])
    with Service(store, fleet) as service, pytest.raises(InputError, match="in /bin/false"):
        until(service.target)


@pytest.mark.parametrize(
    ("devices", "pythons", "cause"),
    [
        ("cuda:0,", [], "use auto"),
        ("cpu,cuda:0", [], "use auto"),
        ("0,1", [], "use auto"),
        ("cuda, cuda:00", [], "twice"),
        ("cpu", ["/tmp"], "not a program"),
    ],
)
def test_bad_places_are_refused_at_once(devices, pythons, cause):
    with pytest.raises(InputError, match=cause):
        on_this_machine(devices, None, pythons)


@pytest.mark.parametrize(
    ("url", "direct"),
    [("sqlite://", False), ("sqlite:///:memory:", False), ("sqlite:///a.db", True)],
)
def test_workers_are_not_sent_to_a_database_in_memory(url, direct):
    (place,) = on_this_machine("cpu", url).find()
    assert (place.database == url) is direct


def test_another_release_is_refused():
    with pytest.raises(InputError, match="different releases"):
        messages.decode(b'[0, "Check", {}]')


def test_even_a_frozen_worker_dies_with_a_killed_daemon(serve, script, until):
    script.set("hold")
    daemon, client = serve("--device", "cuda:0,cuda:1", "--python", script.python())
    assert client.post("/v1/jobs", json=problems(1)).status_code == 202
    (busy,) = until(lambda: script.events("tune"))
    os.kill(busy["pid"], signal.SIGSTOP)
    daemon.kill()
    pids = [event["pid"] for event in script.events("open")]
    assert len(pids) == 2
    until(lambda: not any(map(script.running, pids)))


def test_the_daemon_imports_neither_torch_nor_optuna():
    code = "import sys, gemmtune.daemon.http.server; print({'torch', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"set()\n"
