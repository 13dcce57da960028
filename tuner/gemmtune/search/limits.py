"""The deadlines and ceilings of a search, and how many samples it takes on each kind of device."""

import re
from dataclasses import dataclass

from gemmtune.core.errors import InputError
from gemmtune.core.target import Device

MAX_S = 1_000_000  # `poll` takes a 32-bit count of milliseconds


def require_seconds(name: str, seconds: float) -> None:
    if not 0 < seconds <= MAX_S:
        raise InputError(f"{name} is {seconds}: give a positive number of seconds, up to {MAX_S:,}")


def require_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", name):
        raise InputError(f"the device is {name!r}: use auto, cpu or cuda:N")


@dataclass(frozen=True)
class Limits:
    """Deadlines and ceilings. A worker that passes a deadline is killed."""

    compile_s: float = 120.0  # to compile or load one candidate
    run_s: float | None = None  # extra time to verify or time one; by default, `Effort.run_s`
    setup_s: float = 180.0  # to start a worker, make a problem's inputs or start the library
    spill_bytes: int = 64  # a candidate that spills more is pruned
    compile_workers: int | None = None  # by default, this tuner's share of the spare CPUs
    tuners: int = 1  # how many share this machine's CPUs
    share_gpu: bool = True  # if not, another process on the GPU makes it unavailable

    def __post_init__(self) -> None:
        for name in ("compile_s", "run_s", "setup_s"):
            if (seconds := getattr(self, name)) is not None:
                require_seconds(name, seconds)
        for name in ("compile_workers", "tuners"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"{name} is {count}: use at least 1")


@dataclass(frozen=True)
class Effort:
    """How many samples and rounds a search takes on each load."""

    screening: int  # samples after which a clear loser is dropped
    samples: int  # samples of any other candidate
    finalists: int
    least_rounds: int  # of the final test, which takes more if they fit in `final_s`
    most_rounds: int
    final_s: float
    run_s: float

    @classmethod
    def on(cls, device: Device) -> "Effort":
        # An interpreted launch takes about a second.
        return _GPU if device.is_gpu else _CPU


_GPU = Effort(
    screening=3, samples=10, finalists=5, least_rounds=16, most_rounds=48, final_s=0.2, run_s=10
)
_CPU = Effort(
    screening=1, samples=3, finalists=2, least_rounds=12, most_rounds=20, final_s=0.2, run_s=60
)
