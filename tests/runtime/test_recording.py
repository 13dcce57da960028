"""`GEMMTUNE_RECORD` is written as the job goes, by any number of processes."""

import json
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

from gemmtune.core.problem import Site
from gemmtune.core.wire import Observation, Sample
from gemmtune.runtime import distributed, recording, sampling, winners
from gemmtune.workloads.sources import plan, read_source
from support.mock_daemon import eventually, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORKING = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "record" / "sites.json"))
    monkeypatch.setattr(recording, "GAP_S", 0.05)
    return tmp_path / "record" / "sites.json"


def site(n):
    return Site("dense", "bfloat16", None, n, 32)


def meter_of(n):
    winners.launch_for(site(n), 16, torch.device("cpu"), None)
    return winners.meter_for(site(n), 16, torch.device("cpu"))


def call(meter, times=1):
    """As the call path counts. It runs no kernel, which a fork of a process with CUDA cannot."""
    for _ in range(times):
        meter.calls += 1
        if meter.calls >= meter.due:
            winners.sample_rows(meter, 16, None, False)


def calls_in(path):
    sites = json.loads(path.read_text())["sites"] if path.exists() else []
    assert len({seen["site"]["n"] for seen in sites}) == len(sites)
    return {seen["site"]["n"]: sum(it["calls"] for it in seen["samples"]) for seen in sites}


def started(function, *arguments):
    process = FORKING.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_killed_has_its_record(path, ending):
    def work():
        call(meter_of(8), 500)
        time.sleep(60)

    process = started(work)
    eventually(lambda: calls_in(path) == {8: 500})
    os.kill(process.pid, ending)
    process.join()
    assert [task.problem.site for task in plan(read_source(str(path)))] == [site(8)]


def test_workers_and_their_parent_add_to_one_record_and_no_call_counts_twice(path):
    inherited = meter_of(8)
    call(inherited, 100)

    def work(n):
        for _ in range(20):
            call(meter_of(n))
            call(inherited)
            winners._table.reporter.finish()
        call(inherited)  # left to the worker's end

    workers = [started(work, n) for n in (16, 24, 32)] + [started(call, inherited, 7)]
    eventually(lambda: calls_in(path) and not any(worker.is_alive() for worker in workers))
    winners._table.reporter.finish()
    assert calls_in(path) == {8: 100 + 3 * 21 + 7, 16: 20, 24: 20, 32: 20}
    assert os.listdir(path.parent) == [path.name]


def test_a_fork_waits_until_the_writer_has_left_pydantic(path, monkeypatch):
    inside, to_data = threading.Event(), recording.to_data

    def slowly(value):
        inside.set()
        time.sleep(0.2)
        inside.clear()
        return to_data(value)

    monkeypatch.setattr(recording, "to_data", slowly)
    call(meter_of(8))
    assert inside.wait(30)
    (child := started(lambda: os._exit(inside.is_set()))).join()
    assert child.exitcode == 0


def test_a_writer_that_is_killed_midway_spoils_nothing(path, monkeypatch):
    def die_writing():
        monkeypatch.setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        call(meter_of(16))

    call(meter := meter_of(8))
    winners._table.reporter.finish()
    (process := started(die_writing)).join()
    assert (process.exitcode, calls_in(path)) == (-signal.SIGKILL, {8: 1})
    call(meter)
    winners._table.reporter.finish()
    assert calls_in(path) == {8: 2}


def test_an_earlier_record_is_added_to_and_its_loads_stay_few(path):
    grouped = Site("ragged_m", "bfloat16", None, 8, 32, groups=2)
    path.parent.mkdir()
    earlier = {"site": {"form": "dense", "dtype": "bfloat16", "m": None, "n": 16, "k": 32}}
    sites = [earlier | {"samples": [{"rows": 16, "sizes": [], "calls": 3}], "solved": None}]
    path.write_text(json.dumps({"gemmtune_sites": 1, "sites": sites}))
    for first in range(16):
        samples = Sample(16, (first, 16 - first), 2), Sample(16, (), 1)
        recording._add_to(path, [Observation(grouped, samples)])
    assert calls_in(path) == {16: 3, 8: 48}
    kept = json.loads(path.read_text())["sites"][1]["samples"]
    assert [sample["sizes"][0] for sample in kept] == list(range(8, 16))


def test_a_write_between_a_calls_count_and_its_sample_loses_no_load(path, monkeypatch):
    monkeypatch.setattr(recording, "GAP_S", 60)
    meter = sampling.Meter(Site("ragged_m", "bfloat16", None, 8, 32, groups=2), None, 16, calls=1)
    recorder = recording.Recorder(meters := [], lambda: None)
    meters.append(meter)
    recorder.write()
    sampling.Sampler().sample(meter, 16, torch.tensor([3, 16]))
    recorder.write()
    assert [task.loads[0].sizes for task in plan(read_source(str(path)))] == [(3, 13)]


@pytest.mark.parametrize("content", ["notes", "[1]", '{"gemmtune_sites": 2, "sites": []}'])
def test_a_file_that_is_no_record_is_kept(path, content, caplog):
    path.parent.mkdir()
    path.write_text(content)
    call(meter_of(8))
    winners._table.reporter.finish()
    assert (calls_in(path), path.with_suffix(".json.old").read_text()) == ({8: 1}, content)
    assert len(warnings_in(caplog)) == 1


def test_a_path_that_cannot_be_written_costs_one_warning_and_no_call(path, caplog):
    path.parent.write_text("a file, where the folder should be")
    meter = meter_of(8)
    for _ in range(3):
        call(meter)
        winners._table.reporter.finish()
    assert ["correct GEMMTUNE_RECORD" in said for said in warnings_in(caplog)] == [True]
    path.parent.unlink()
    eventually(lambda: calls_in(path) == {8: 3})


@pytest.mark.parametrize(("given", "folder"), [("new/sites.json", "new"), (".", "")])
def test_a_rank_records_under_its_number_after_its_group_and_its_directory_are_gone(
    given, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("GEMMTUNE_RECORD", given)
    with monkeypatch.context() as in_group:
        in_group.chdir(tmp_path)
        in_group.setattr(distributed, "rank", lambda: 3)
        call(meter := meter_of(8))
    call(meter)
    winners._table.reporter.finish()
    assert calls_in(tmp_path / folder / "sites-rank3.json") == {8: 2}


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_stays_and_its_target_is_written(path, exists, tmp_path):
    path.parent.mkdir()
    path.symlink_to(target := tmp_path / "target.json")
    if exists:
        target.touch()
    call(meter_of(8))
    winners._table.reporter.finish()
    assert (path.is_symlink(), calls_in(target)) == (True, {8: 1})


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("linked", [False, True])
def test_a_pipe_is_left_alone_with_one_warning(path, linked, rank, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(distributed, "rank", lambda: rank)
    path.parent.mkdir()
    os.mkfifo(pipe := tmp_path / "pipe" if linked else path)
    if linked:
        path.symlink_to(pipe)
    for _ in range(2):
        call(meter_of(8))
        winners._table.reporter.finish()
    assert (path.is_fifo(), os.listdir(path.parent)) == (True, [path.name])
    assert ["not a regular file" in said for said in warnings_in(caplog)] == [True]
