"""What the ranks are doing: the stage that each has named, and the Python stack that it dumps."""

import os
import re
import signal
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

# A process ignores it unless it asks for it, so it can be sent to ranks' compilers too.
STACK_SIGNAL = signal.SIGURG
STACK_WAIT_S = 2.0
POLL_S = 0.1
FRAMES_SHOWN = 3

_FRAMES_DUMPED = 100  # faulthandler's limit for a thread
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)


class _Frame(NamedTuple):
    path: str
    line: str
    function: str


def stage_of(folder: Path, rank: int) -> str:
    path = folder / f"{rank}.stage"
    return path.read_text() if path.exists() else "starting"


def stages(folder: Path, world: int) -> str:
    return _grouped([stage_of(folder, rank) for rank in range(world)])


def whereabouts(folder: Path, world: int, process_group: int) -> str:
    """Describe each rank's stage and running code, and any signs that it is only slow."""
    dumps = _stack_dumps(folder, world, process_group)
    doings = [
        f"{stage_of(folder, rank)}, {_place(dump)}" if dump is not None else "starting"
        for rank, dump in enumerate(dumps)
    ]
    changes = [path.stat().st_mtime for path in folder.glob("*.stage")]
    notes = [f"the last stage began {time.time() - max(changes):.0f} s ago"] if changes else []
    if (load := os.getloadavg()[0]) > (cpus := os.cpu_count() or 1):
        notes.append(f"the machine is overloaded: its load is {load:.0f} on {cpus} CPUs")
    return "; ".join([_grouped(doings), *notes])


def _grouped(doings: list[str]) -> str:
    """Join the ranks' descriptions in one line, listing equal ones once."""
    ranks: dict[str, list[str]] = {}
    for rank, doing in enumerate(doings):
        ranks.setdefault(doing, []).append(str(rank))
    return "; ".join(
        f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers)}: {doing}"
        for doing, numbers in ranks.items()
    )


def _stack_dumps(folder: Path, world: int, process_group: int) -> list[str | None]:
    """Signal the ranks to dump their stacks, and read them. A rank not yet started has `None`."""
    paths = [folder / f"{rank}.stack" for rank in range(world)]
    started = [path.exists() for path in paths]
    os.killpg(process_group, STACK_SIGNAL)
    deadline, dumps = time.monotonic() + STACK_WAIT_S, None
    while True:
        time.sleep(POLL_S)
        earlier = dumps
        dumps = [p.read_text() if ok else None for p, ok in zip(paths, started, strict=True)]
        if (dumps == earlier and "" not in dumps) or time.monotonic() > deadline:
            return dumps


def _place(dump: str) -> str:
    """Describe the innermost frames of a stack dump, outside the standard library."""
    frames = _working_thread(dump)
    if not frames:
        return "with no answer (it is stopped, or blocked in the system)"
    shown = [frame for frame in frames if not _is_plumbing(frame)][:FRAMES_SHOWN] or frames[:1]
    return "in " + " < ".join(
        f"{frame.function} ({'/'.join(Path(frame.path).parts[-2:])}:{frame.line})"
        for frame in shown
    )


def _working_thread(dump: str) -> list[_Frame]:
    """The busy thread's frames, innermost first. On a GPU, a backward pass has its own thread."""
    parts = dump.strip().split("\n\n")
    *others, main = ([_Frame(*found) for found in _FRAME.findall(part)] for part in parts)
    if main and main[0].function == "_engine_run_backward":
        for frames in others:
            paths = [frame.path for frame in frames]
            if len(paths) >= _FRAMES_DUMPED or any("autograd/function" in path for path in paths):
                return frames
    return main


def _is_plumbing(frame: _Frame) -> bool:
    """Whether a frame is in the standard library, which shows that a rank waits but not why."""
    standard = frame.path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return standard and "-packages/" not in frame.path
