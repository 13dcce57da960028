"""Compiling kernels in subprocesses, so that neither Inductor nor a step waits for them.

A subprocess fills the on-disk cache, and the job later loads from there. An empty file in that
cache marks each binary that a job or a tuner has compiled, so that a warm job starts no process.
"""

import contextlib
import functools
import importlib
import json
import os
import queue
import select
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait

from gemmtune.core.errors import first_line
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Site
from gemmtune.core.process import cpus_of_this_rank, same_imports
from gemmtune.core.results import Candidate
from gemmtune.core.target import LIBRARY, Device
from gemmtune.core.wire import to_data
from gemmtune.kernels import cache, registry
from gemmtune.kernels.versions import kernels_digest

MAX_WORKERS = 8
COMPILE_S = 180.0
IDLE_S = 60.0  # long enough for a backward graph to follow its forward one
IMPORT_SWITCH_S = 1e-4

# What a family imports when it first loads a kernel, where a step would notice the wait.
_LOADERS = {"cute": "tvm_ffi"}

Outcome = Future[str | None]  # why it failed, if it did

_lock = threading.Lock()
_jobs: dict[str, Outcome] = {}
_waiting: queue.SimpleQueue[tuple[str, bytes, Outcome]] = queue.SimpleQueue()
_drivers = 0


def prepare(site: Site, candidate: Candidate, spec: Device, again: bool = False) -> list[Outcome]:
    """Start the candidate's compile, if it needs one. With `again`, no mark is trusted."""
    key = _key(site, candidate, spec)
    if key is None or (cache.is_marked(key) and not again):
        return []
    with _lock:
        if key not in _jobs:
            _jobs[key] = Future()
            request = json.dumps([to_data(part) for part in (site, candidate, spec)])
            _waiting.put((key, request.encode() + b"\n", _jobs[key]))
            _add_drivers(sum(not job.done() for job in _jobs.values()))
        return [_jobs[key]]


def import_loader(family: str) -> list[Outcome]:
    """Import in the background what loading the family's kernels needs."""
    if (module := _LOADERS.get(family)) is None:
        return []
    with _lock:
        if module not in _jobs:
            _jobs[module] = Future()
            threading.Thread(target=_import, args=(module, _jobs[module]), daemon=True).start()
        return [_jobs[module]]


def warm(count: int) -> None:
    """Start workers before their jobs are known: importing torch takes as long as a compile."""
    with _lock:
        _add_drivers(count)


def wait_for(site: Site, candidates: Iterable[Candidate], spec: Device) -> None:
    """Let compiles that are under way end, so that none is done twice."""
    keys = (_key(site, candidate, spec) for candidate in candidates)
    wait([_jobs[key] for key in keys if key in _jobs], COMPILE_S)


def note_compiled(site: Site, candidate: Candidate, spec: Device) -> None:
    """Mark the candidate's binary as cached, so that no later job starts a process for it."""
    if key := _key(site, candidate, spec):
        cache.mark(key)


@functools.lru_cache(maxsize=4096)
def _key(site: Site, candidate: Candidate, spec: Device) -> str | None:
    """The key of the candidate's binary, or `None` if it has none."""
    if not spec.is_gpu or (candidate.family == LIBRARY and site.epilogue is None):
        return None
    kernel = registry.kernel_named(candidate.kernel)
    assert kernel is not None
    binary = kernel.binary_key(site, candidate.config, spec)
    return content_key((kernel.name, kernel.versions(), kernels_digest(), spec.arch, binary))


def _add_drivers(wanted: int) -> None:
    global _drivers
    cpus = cpus_of_this_rank()
    while _drivers < min(wanted, max(cpus - 1, 1), MAX_WORKERS):
        threading.Thread(target=_drive, name="gemmtune-compile", daemon=True).start()
        _drivers += 1


def _drive() -> None:
    """Feed one worker, until there has been nothing to do for a while."""
    global _drivers
    worker = _Worker()
    with contextlib.suppress(OSError):
        worker.start()
    while True:
        try:
            key, request, outcome = _waiting.get(timeout=IDLE_S)
        except queue.Empty:
            with _lock:
                if not _waiting.empty():
                    continue
                _drivers -= 1
            return worker.stop()
        if (failure := worker.compile(request)) is None:
            cache.mark(key)
        outcome.set_result(failure)


class _Worker:
    """A process that runs `compile_worker.py` with no GPU. It ends when this one does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            environment = os.environ | same_imports()
            environment.pop("TRITON_INTERPRET", None)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gemmtune.runtime.compile_worker"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the job
            )
        return self._process

    def compile(self, request: bytes) -> str | None:
        """Have the process compile one kernel. Returns why it failed, if it did."""
        try:
            process = self.start()
            assert process.stdin is not None
            assert process.stdout is not None
            process.stdin.write(request)
            answer = select.poll()  # `select` fails in a job with over 1,024 open files
            answer.register(process.stdout, select.POLLIN)
            if not answer.poll(COMPILE_S * 1000):
                raise TimeoutError(f"no answer in {COMPILE_S:.0f} s")
            if not (line := process.stdout.readline()):
                raise EOFError("it ended")
            failure: str | None = json.loads(line)
        except (OSError, EOFError, ValueError) as error:
            self.stop()
            return f"the compiler's process failed: {first_line(error)}"
        return failure

    def stop(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None


def _import(module: str, outcome: Outcome) -> None:
    """Import a module in this thread, without slowing the job's own."""
    # Each torch op gives up the GIL, and would wait a whole interval to get it back from here.
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(min(interval_s, IMPORT_SWITCH_S))
    try:
        importlib.import_module(module)
    except Exception as error:
        outcome.set_result(f"{module} does not import: {first_line(error)}")
    else:
        outcome.set_result(None)
    finally:
        sys.setswitchinterval(interval_s)


def _after_fork() -> None:
    global _lock, _jobs, _waiting, _drivers
    _lock, _jobs, _waiting, _drivers = threading.Lock(), {}, queue.SimpleQueue(), 0


os.register_at_fork(after_in_child=_after_fork)
