import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from gemmtune.core.errors import InputError
from gemmtune.validate.ranks import activity, launch
from gemmtune.validate.ranks.launch import RankError, run_ranks
from gemmtune.validate.ranks.placement import Placement, place
from validate import rank_jobs

PATIENCE_S = 300
LOOPBACK = {"0100007F", "00000000000000000000000001000000"}


def recorded(folder):
    return {int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()}


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_nothing_is_left(folder, world=2):
    assert len(recorded(folder)) == 2 * world + 1
    assert not any(map(running, recorded(folder)))
    assert not Path((folder / "scratch").read_text()).exists()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ranks_talk_on_loopback_alone(tmp_path, capfd):
    results = run_ranks(rank_jobs.add_up, tmp_path, place(3, "cpu"), PATIENCE_S)
    assert [result[:2] for result in results] == [(0, 6.0), (1, 6.0), (2, 6.0)]
    addresses = {address for result in results for address in result[2]}
    assert addresses
    assert addresses <= LOOPBACK
    assert capfd.readouterr().out == ""
    assert_nothing_is_left(tmp_path, 3)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("die", r"^rank 1 died \(Killed\) while misbehaving"),
        ("exit", r"^rank 1 died \(exit status 0\) while misbehaving; its last output: goodbye$"),
        ("raise", r"^rank 1 failed while misbehaving: ValueError: planted \(at rank_jobs.py"),
    ],
)
def test_the_rank_at_fault_is_named(tmp_path, how, cause):
    with pytest.raises(RankError, match=cause):
        run_ranks(rank_jobs.misbehave, (how, tmp_path), place(2, "cpu"), PATIENCE_S)
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("die", r"^rank 3 died \(Killed\)"),
        ("run out of memory", r"^rank 3 failed .*can't allocate memory"),
        ("abort peers", r"^rank 3 failed .*can't allocate memory"),
    ],
)
def test_peers_that_end_before_the_rank_at_fault_are_not_blamed(how, cause):
    with pytest.raises(RankError, match=cause):
        run_ranks(rank_jobs.end_slowly, how, place(4, "cpu"), PATIENCE_S)


def test_a_hung_rank_ends_at_the_deadline(tmp_path, monkeypatch, caplog):
    wait = launch._wait

    def once_it_hangs(supervisor, folder, world, _):
        wait_until(lambda: activity.stage_of(folder, 2) == "misbehaving")
        wait(supervisor, folder, world, 0.5)

    monkeypatch.setattr(launch, "_wait", once_it_hangs)
    monkeypatch.setattr(launch, "PROGRESS_S", 0.1)
    with caplog.at_level("INFO", "gemmtune.validate"), pytest.raises(RankError) as raised:
        run_ranks(rank_jobs.misbehave, ("hang", tmp_path), place(3, "cpu"), PATIENCE_S)
    assert re.match(
        r"a rank hung.* 0.5 s; ranks 0, 1: waiting, in barrier \(distributed/\S+\) < .*"
        r"misbehave \(validate/rank_jobs.py:\d+\); rank 2: misbehaving, with no answer",
        str(raised.value),
    )
    assert caplog.messages[0].endswith("ranks 0, 1: waiting; rank 2: misbehaving")
    assert_nothing_is_left(tmp_path, 3)


def test_a_backward_pass_is_found_in_its_own_thread():
    def thread(*frames):
        lines = (f'  File "{path}", line 7 in {function}' for path, function in frames)
        return "\n".join(["Thread 0x1 (most recent call first):", *lines])

    idle = thread((threading.__file__, "wait"), ("/p/runtime/reporting.py", "_run"))
    backward = thread(
        (threading.__file__, "wait"),
        ("/p/runtime/async_compile.py", "wait_for"),
        ("/p/torch/autograd/function.py", "apply"),
    )
    main = thread(("/p/torch/autograd/graph.py", "_engine_run_backward"))
    assert activity._place("\n\n".join([idle, backward, main])) == (
        "in wait_for (runtime/async_compile.py:7) < apply (autograd/function.py:7)"
    )
    assert activity._place(f"{idle}\n\n{main}") == "in _engine_run_backward (autograd/graph.py:7)"


def test_ranks_share_the_cpus(monkeypatch):
    monkeypatch.setattr(launch, "usable_cpus", lambda: 16)
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    environment = launch._environment(place(4, "cpu"))
    assert environment["TORCHINDUCTOR_COMPILE_THREADS"] == environment["LOCAL_WORLD_SIZE"] == "4"


def test_nothing_survives_a_killed_parent(tmp_path):
    code = (
        "import sys; from validate import rank_jobs; "
        "from gemmtune.validate.ranks import launch, placement; "
        "ranks = placement.place(2, 'cpu'); "
        "launch.run_ranks(rank_jobs.misbehave, ('hang', sys.argv[1]), ranks, 600)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], env=environment) as parent:
        try:
            wait_until(lambda: len(recorded(tmp_path)) == 5 or parent.poll() is not None)
            assert all(map(running, recorded(tmp_path)))
        finally:
            parent.kill()
    wait_until(lambda: not any(map(running, recorded(tmp_path))))
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("gpus", "world", "device", "expected"),
    [
        (0, 2, "auto", Placement("gloo-cpu", ("cpu", "cpu"))),
        (8, 2, "cpu", Placement("gloo-cpu", ("cpu", "cpu"))),
        (2, 2, "auto", Placement("nccl", ("cuda:0", "cuda:1"))),
        (1, 2, "cuda", Placement("gloo-shared-gpu", ("cuda:0", "cuda:0"))),
        (8, 2, "cuda:3", Placement("gloo-shared-gpu", ("cuda:3", "cuda:3"))),
        (8, 1, "cuda:3", Placement("nccl", ("cuda:3",))),
    ],
)
def test_placement(monkeypatch, gpus, world, device, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert place(world, device) == expected


@pytest.mark.parametrize(("gpus", "device"), [(0, "cuda"), (2, "cuda:2")])
def test_a_missing_gpu_is_bad_input(monkeypatch, gpus, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(InputError, match=f"sees {gpus} GPUs"):
        place(2, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "transport"), [(1, "nccl"), (2, "gloo-shared-gpu")])
def test_ranks_on_one_gpu(tmp_path, world, transport):
    placement = place(world, "cuda:0")
    assert placement.transport == transport
    results = run_ranks(rank_jobs.add_up, tmp_path, placement, PATIENCE_S)
    assert {result[1] for result in results} == {world * (world + 1) / 2}
    assert_nothing_is_left(tmp_path, world)
