"""A worker that someone kills takes no candidate's name with it."""

import os
import signal

import pytest

from gemmtune.search.compile_pool import _Compiler
from gemmtune.search.measure.worker import DeviceSession
from gemmtune.search.protocols import UnavailableError
from gemmtune.search.tuner import Tuner
from gemmtune.search.worker_process import Worker
from support.planted import config


@pytest.fixture
def strike(monkeypatch):
    """Signals the worker as each of the first `times` calls of a method is sent."""

    def arrange(doomed, number, times):
        real_call, left = Worker.call, [number] * times

        def call(worker, method, *arguments, **options):
            if method is doomed and left:
                os.kill(worker.pid, left.pop())
            return real_call(worker, method, *arguments, **options)

        monkeypatch.setattr(Worker, "call", call)
        return left

    return arrange


@pytest.mark.parametrize(
    "method",
    [
        _Compiler.compile,
        DeviceSession.prepare,
        DeviceSession.load,
        DeviceSession.verify,
        DeviceSession.time,
    ],
)
def test_one_kill_is_only_a_delay(store, task, planted, strike, method):
    left = strike(method, signal.SIGKILL, 1)
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        result = tuner.tune(task, 300)
    assert (left, result.promoted, [*result.outcomes]) == ([], True, ["ok"])


def test_a_candidate_that_is_killed_again_is_out_of_memory(store, task, planted, strike):
    strike(DeviceSession.verify, signal.SIGKILL, 2)
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        assert tuner.tune(task, 300).outcomes == {"out_of_memory": 1}


def test_a_worker_that_is_told_to_stop_leaves_the_task_open(store, task, planted, strike):
    strike(DeviceSession.verify, signal.SIGTERM, 1)
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        with pytest.raises(UnavailableError, match="stopped from outside"):
            tuner.tune(task, 300)
        assert tuner.tune(task, 300).promoted
