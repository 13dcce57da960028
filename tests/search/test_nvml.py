"""Reading NVML on Grace systems, under MIG and from other releases, against a stand-in."""

from types import SimpleNamespace

import pynvml
import pytest

from gemmtune.core.results import Conditions
from gemmtune.search.measure import gpu_state
from gemmtune.search.measure.gpu_contention import ContentionMonitor
from gemmtune.search.protocols import UnavailableError

GIB = 1 << 30
FORMER = ["nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetTemperature"]
CURRENT = ["nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetTemperatureV"]
HOT = Conditions(1200, 1200, 88, 300.0, ("hardware_thermal",))


def card(**changes):
    """A device's answers, by query. NVML says that the others are not supported."""
    return {
        "Name": "NVIDIA H100 80GB HBM3",
        "ComputeRunningProcesses": [],
        "MemoryInfo": SimpleNamespace(used=0),
        "UtilizationRates": SimpleNamespace(gpu=0),
        "ClockInfo": 1200,
        "MaxClockInfo": 1980,
        "PowerUsage": 300_000,
        **dict.fromkeys(["Temperature", "TemperatureV"], 88),
        **dict.fromkeys(["CurrentClocksThrottleReasons", "CurrentClocksEventReasons"], 0x40),
    } | changes


def raising(code):
    def query(*_):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def devices(monkeypatch):
    """By UUID. They stand behind the real module's names."""
    found = {}

    def answering(name):
        refuse = raising(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return lambda device, *_: device[name] if name in device else refuse()

    for name in [*dir(pynvml), *FORMER, *CURRENT, "nvmlDeviceGetNumaNodeId"]:
        if name.startswith("nvmlDeviceGet"):
            query = answering(name.removeprefix("nvmlDeviceGet"))
            monkeypatch.setattr(pynvml, name, query, raising=False)
    absent = raising(pynvml.NVML_ERROR_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda u: found.get(u) or absent())
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    gpu_state._handles.cache_clear()
    yield found
    gpu_state._handles.cache_clear()


@pytest.mark.parametrize(
    "grace", [{"Name": "NVIDIA GH200 480GB"}, {"Name": "NVIDIA GB200"}, {"NumaNodeId": 1}]
)
def test_the_page_cache_of_a_grace_system_is_no_neighbour(devices, grace):
    gpu = devices["GPU-a"] = card(MemoryInfo=SimpleNamespace(used=30 * GIB), **grace)
    monitor = ContentionMonitor("GPU-a")
    monitor.require_vacant()
    monitor.note_arrival(2 * GIB)
    gpu["MemoryInfo"].used = 60 * GIB
    monitor.require_alone(0)

    gpu["UtilizationRates"].gpu = 90
    with pytest.raises(UnavailableError, match="90% busy"):
        monitor.require_vacant()
    gpu["ComputeRunningProcesses"].append(SimpleNamespace(pid=7))
    with pytest.raises(UnavailableError, match="pid 7"):
        monitor.require_vacant()


def test_on_other_cards_memory_gives_a_hidden_process_away(devices):
    devices["GPU-a"] = card(MemoryInfo=SimpleNamespace(used=30 * GIB))
    with pytest.raises(UnavailableError, match="30720 MiB in use"):
        ContentionMonitor("GPU-a").require_vacant()


@pytest.mark.parametrize("uuid", ["GPU-b", "MIG-b"])
def test_a_mig_instance_has_its_own_users_and_its_cards_clocks(devices, uuid):
    parent = devices["GPU-a"] = card(ComputeRunningProcesses=[SimpleNamespace(pid=5)])
    own = []
    devices["MIG-b"] = {"ComputeRunningProcesses": own, "DeviceHandleFromMigDeviceHandle": parent}
    assert (gpu_state.conditions_of(uuid), gpu_state.highest_clock_mhz(uuid)) == (HOT, 1980)
    ContentionMonitor(uuid).require_vacant()
    own.append(SimpleNamespace(pid=7))
    with pytest.raises(UnavailableError, match=r"\(pid 7\)"):
        ContentionMonitor(uuid).require_vacant()


@pytest.mark.parametrize("names", [FORMER, CURRENT])
@pytest.mark.parametrize("lacking", ["the module", "the driver"])
def test_cuda_14_and_older_drivers_give_the_same_readings(devices, monkeypatch, names, lacking):
    devices["GPU-a"] = card()
    for name in names:
        if lacking == "the module":
            monkeypatch.delattr(pynvml, name)
        else:
            absent = raising(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            monkeypatch.setattr(pynvml, name, absent)
    assert gpu_state.conditions_of("GPU-a") == HOT


def test_a_gpu_that_nvml_does_not_show_gets_one_warning(devices, caplog):
    assert gpu_state.conditions_of("GPU-a") == Conditions()
    assert gpu_state.usage_of("GPU-a") == gpu_state.Usage()
    assert caplog.text.count("NVML does not show GPU-a") == 1
