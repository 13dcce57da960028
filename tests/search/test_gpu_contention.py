"""A real tuner on the CPU, told that it is on a GPU which a fake NVML describes."""

import dataclasses
import subprocess
import sys
import threading
import time
import uuid
from types import SimpleNamespace

import pynvml
import pytest

from gemmtune.search.limits import Limits
from gemmtune.search.measure import gpu_lock, gpu_state, measurer
from gemmtune.search.measure.worker import DeviceSession
from gemmtune.search.protocols import UnavailableError
from gemmtune.search.tuner import Tuner
from gemmtune.search.worker_process import Worker
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import contiguous_site
from support.planted import config

GIB = 1 << 30
POLITE = Limits(share_gpu=False)
# How NVML lists the processes on a GPU, given their pids in our namespace.
VIEWS = {
    "our pids": lambda pids: pids,
    "the host's pids": lambda pids: [pid + 1_000_000 for pid in pids],
    "one pid for all": lambda pids: [1] * len(pids),
    "hidden": lambda pids: [],
}


class FakeNvml:
    """Has only queries, so anything that changed a setting would fail."""

    NVMLError, nvmlMemory_v2 = pynvml.NVMLError, pynvml.nvmlMemory_v2
    NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_TEMPERATURE_GPU = range(3)

    def __init__(self):
        self.uuid, self.view = f"GPU-{uuid.uuid4()}", VIEWS["our pids"]
        self.contexts, self.others, self.displays = [], [], []
        self.reasons, self.clock_mhz, self.timings = 0, 1980, 0
        self.after_timing, self.listed_from = lambda timings: None, DeviceSession.occupy

    def ours(self):
        return [worker.pid for worker in self.contexts if worker.alive]

    def __getattr__(self, name):
        pids = self.ours() + self.others
        used = len(self.ours()) * GIB // 2 + (len(self.others) + len(self.displays)) * 8 * GIB
        answer = {
            "Init": None,
            "HandleByUUID": self.uuid,
            "ComputeRunningProcesses": [SimpleNamespace(pid=pid) for pid in self.view(pids)],
            "GraphicsRunningProcesses": self.displays,
            "MemoryInfo": SimpleNamespace(used=used),
            "UtilizationRates": SimpleNamespace(gpu=0),
            "Name": "NVIDIA H100 80GB HBM3",
            "NumaNodeId": None,
            "CurrentClocksEventReasons": self.reasons,
            "ClockInfo": self.clock_mhz,
            "MaxClockInfo": 1980,
            "PowerUsage": 300_000,
            "TemperatureV": 60,
        }[name.removeprefix("nvml").removeprefix("DeviceGet")]
        assert hasattr(pynvml, name)
        return lambda *arguments: answer


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    fake, real_call = FakeNvml(), Worker.call

    def call(worker, method, *arguments, **options):
        answer = real_call(worker, method, *arguments, **options)
        if method is fake.listed_from:
            fake.contexts.append(worker)
        if method is DeviceSession.time:
            fake.timings += 1
            # Each timing can be told by its samples, and none is an outlier by chance.
            steady = [[[100.0 + fake.timings] * len(s) for s in c] for c in answer.samples_us]
            answer = dataclasses.replace(answer, samples_us=steady)
            fake.after_timing(answer)
        return (answer[0], fake.uuid) if method is DeviceSession.open else answer

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(gpu_state, "pynvml", fake)
    monkeypatch.setattr(measurer, "SETTLE_S", 0)
    monkeypatch.setattr(measurer, "COOLING_S", (0, 0))
    monkeypatch.setattr(gpu_lock, "SHARED_FOLDER", tmp_path)
    return fake


@pytest.fixture
def tuner_with(store, planted, nvml):
    def make(limits=POLITE, configs=2):
        kernel = planted(*(config(copy=copy) for copy in range(configs)))
        return Tuner(store, "cpu", kernels=[kernel], limits=limits)

    return make


def samples(store, task, tuner):
    return [us for trial in store.trials(task.problem, tuner.target) for us in trial.samples_us]


@pytest.mark.parametrize("view", VIEWS)
def test_it_yields_to_a_newcomer_and_never_to_itself(store, task, nvml, tuner_with, view):
    nvml.view = VIEWS[view]
    nvml.after_timing = lambda _: nvml.timings == 3 and nvml.others.append(7)
    with tuner_with() as tuner:
        with pytest.raises(UnavailableError, match="another process"):
            tuner.tune(task, 300)
        assert samples(store, task, tuner) == [101, 102, 102]  # and none of the third timing
        for attempt in (tuner.require_device, lambda: tuner.tune(task, 300)):
            with pytest.raises(UnavailableError, match="is using the GPU"):
                attempt()
        assert (len(nvml.contexts), nvml.ours()) == (1, [])

        nvml.others.clear()
        assert tuner.tune(task, 300).promoted
        tuner.require_device()
        assert nvml.ours()

        nvml.others.append(7)  # while it is idle
        with pytest.raises(UnavailableError):
            tuner.require_device()
        assert not nvml.ours()


def test_a_worker_that_is_listed_twice_is_learnt(task, nvml, tuner_with):
    nvml.view = lambda pids: pids * 2
    with tuner_with() as tuner:
        with pytest.raises(UnavailableError):
            tuner.tune(task, 300)
        tuner.require_device()
        assert tuner.tune(task, 300).promoted


@pytest.mark.parametrize("asked_first", [False, True])
def test_a_worker_that_is_listed_before_it_takes_the_gpu(task, nvml, tuner_with, asked_first):
    nvml.view, nvml.listed_from = VIEWS["the host's pids"], DeviceSession.open
    with tuner_with() as tuner:
        if asked_first:
            tuner.require_device()
        assert tuner.tune(task, 300).promoted
        tuner.require_device()


def test_a_shared_gpu_is_used_and_freed(task, nvml, tuner_with):
    nvml.others.append(7)
    with tuner_with(Limits()) as tuner:
        assert tuner.tune(task, 300).promoted
        assert nvml.ours()
        tuner.release()
        tuner.require_device()
        assert not nvml.ours()


def test_a_desktop_and_power_capping_disturb_nothing(store, task, nvml, tuner_with):
    nvml.displays.append(SimpleNamespace(pid=9))
    nvml.reasons, nvml.clock_mhz = 0x04, 1200
    with tuner_with() as tuner:
        assert tuner.tune(task, 300).promoted
    assert set(samples(store, task, tuner)) == {100 + n + 1 for n in range(nvml.timings)}


def test_without_nvml_it_tunes(task, nvml, tuner_with):
    def absent(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    nvml.nvmlInit = nvml.nvmlDeviceGetHandleByUUID = absent
    with tuner_with() as tuner:
        assert tuner.tune(task, 300).promoted


@pytest.mark.parametrize(
    ("reasons", "clock_mhz", "dropped"),
    [(0x08, 1980, True), (0x20, 1200, True), (0x20, 1965, False)],
)
def test_throttled_samples_are_dropped(store, task, nvml, tuner_with, reasons, clock_mhz, dropped):
    nvml.clock_mhz = clock_mhz
    nvml.after_timing = lambda _: setattr(nvml, "reasons", reasons if nvml.timings == 1 else 0)
    with tuner_with() as tuner:
        assert tuner.tune(task, 300).promoted
    assert samples(store, task, tuner)[0] == (102 if dropped else 101)


def test_lasting_throttling_pauses(store, task, nvml, tuner_with):
    nvml.reasons = 0x80
    with tuner_with() as tuner:
        for attempt in (lambda: tuner.tune(task, 300), tuner.require_device):
            with pytest.raises(UnavailableError, match=r"throttled \(power_brake\)"):
                attempt()
        assert (samples(store, task, tuner), nvml.ours()) == ([], [])


def test_a_disturbed_sample_is_taken_again(store, task, nvml, tuner_with):
    def disturb(timings):
        if nvml.timings == 2:
            timings.samples_us[0][0][0] = 900.0

    nvml.after_timing = disturb
    with tuner_with() as tuner:
        tuner.tune(task, 300)
    assert samples(store, task, tuner)[:3] == [101, 102, 103]


def test_rounds_are_dropped_whole():
    samples_us = [[[10, 11, 50, 12]], [[20, 90, 21, 22]]]
    assert gpu_state.undisturbed(samples_us) == 2
    assert gpu_state.least_disturbed(samples_us, 2) == [[[10, 12]], [[20, 22]]]
    assert gpu_state.least_disturbed(samples_us, 3) == [[[10, 11, 12]], [[20, 90, 22]]]


def test_no_candidate_is_blamed_for_memory_that_a_newcomer_took(store, task, nvml, planted):
    kernel = planted(config(), config("out_of_memory"))
    arrive = lambda trial: nvml.others.append(7)  # noqa: E731
    with Tuner(store, "cpu", kernels=[kernel], limits=POLITE, on_trial=arrive) as tuner:
        with pytest.raises(UnavailableError):
            tuner.tune(task, 300)
        assert kernel.logged("load")[-1] == "out_of_memory"
    assert [trial.outcome for trial in store.trials(task.problem, tuner.target)] == ["ok"]


HOLDER = """
import pathlib, sys
from gemmtune.search.measure import gpu_lock
gpu_lock.SHARED_FOLDER = pathlib.Path(sys.argv[1])
with gpu_lock.locked_gpu(sys.argv[2], 60):
    print(flush=True)
    input()
"""


def test_another_process_s_turn_is_waited_for_until_it_dies(task, nvml, tuner_with, tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path, nvml.uuid]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with (
            pytest.raises(UnavailableError, match="is measuring"),
            gpu_lock.locked_gpu(nvml.uuid, 0.05),
        ):
            pass
        seen = []
        timer = threading.Timer(2, lambda: (seen.extend(nvml.contexts), holder.kill()))
        with tuner_with(Limits()) as tuner:
            tuner._measurer.start()
            timer.start()
            assert tuner.tune(task, 300).promoted
        timer.join()
    assert seen == []


def test_turns_never_overlap_and_nobody_starves(nvml):
    order = []

    def take_turns(name):
        while min(order.count("a"), order.count("b")) < 10:
            with gpu_lock.locked_gpu(nvml.uuid, 60):
                order.append(name)
                time.sleep(0.005)
                order.append(name)

    threads = [threading.Thread(target=take_turns, args=name) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert order[::2] == order[1::2]
    assert {*order} == {"a", "b"}


@pytest.mark.gpu
def test_on_a_gpu_it_yields_to_a_real_process_and_not_to_itself(store, planted):
    task = synthetic_task(contiguous_site("ragged_m", "bfloat16", 40, 32, 32, 4), 40)
    neighbour = "import torch; x = torch.ones(1 << 30, device='cuda'); print(flush=True); input()"
    with Tuner(store, "cuda:0", kernels=[planted(config())], limits=POLITE) as tuner:
        try:
            tuner.require_device()
        except UnavailableError as error:
            pytest.skip(f"run it alone, on a vacant GPU: {error}")
        assert tuner.tune(task, 1).promoted
        tuner.require_device()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", neighbour], **pipes) as other:
            try:
                other.stdout.readline()
                for _ in range(2):  # with our worker on the GPU, and then without
                    with pytest.raises(UnavailableError):
                        tuner.require_device()
            finally:
                other.kill()
        assert tuner.tune(task, 1).winner
