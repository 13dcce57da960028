"""Disposable worker processes: every call has a deadline, and no worker outlives its parent."""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import resource
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar, TypeVarTuple

import torch

from gemmtune.core.errors import CompileError, GemmtuneError, first_line
from gemmtune.core.process import describe_exit, die_with_parent
from gemmtune.core.results import Outcome
from gemmtune.kernels.registry import all_kernels
from gemmtune.search.protocols import UnavailableError

EXIT_WAIT_S = 30.0  # a GPU's memory is free only once its process is gone
# Signals that ask a service to stop, and what multiprocessing reports when its server has stopped.
OUTSIDE_EXITS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, 255)

S = TypeVar("S")
R = TypeVar("R")
Args = TypeVarTuple("Args")

# Starting a process polls every other one, and two threads that poll one lose its exit status.
_polling = threading.Lock()


class SetupError(GemmtuneError):
    """A worker or a problem cannot be set up. No candidate is to blame."""


class CallError(GemmtuneError):
    """A call failed in a worker. If it is `fatal`, that worker has been ended."""

    def __init__(self, outcome: Outcome, reason: str, fatal: bool = True) -> None:
        super().__init__(outcome, reason, fatal)
        self.outcome, self.reason, self.fatal = outcome, reason, fatal

    def __str__(self) -> str:
        return self.reason


class KilledError(CallError):
    """A worker got `SIGKILL`: from a person, or from a system that is short of memory."""


def despite_a_kill(attempt: Callable[[], R]) -> R:
    """Call `attempt`, and once more if its worker is killed.

    A stored failure is final, so a candidate is blamed for a kill only if it happens twice.
    """
    try:
        return attempt()
    except KilledError:
        return attempt()


class Worker(Generic[S]):
    """A process that holds one `state()` and runs its methods, one at a time."""

    def __init__(self, state: Callable[[], S], environment: dict[str, str], start_s: float) -> None:
        context = _context()
        self._pipe, their_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(their_end, state, environment), daemon=True
        )
        try:
            with _polling, their_end:
                self._process.start()
            self.pid: int = self._process.pid
            self._receive(start_s)
        except (CallError, OSError, EOFError) as error:
            self._pipe.close()
            raise SetupError(f"a worker process did not start: {first_line(error)}") from None

    @property
    def alive(self) -> bool:
        return not self._pipe.closed and self._exit_code() is None

    def call(self, method: Callable[[S, *Args], R], *args: *Args, deadline_s: float) -> R:
        """Run a method of the state. Raises `CallError` if it raises, crashes or is late."""
        # If the worker has just died, the answer says how.
        with contextlib.suppress(ConnectionError):
            self._pipe.send((method, args))
        return self._receive(deadline_s)

    def kill(self) -> None:
        """End the process and any compiler that it has started. Safe from any thread."""
        if self._exit_code() is None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        wait([self._process.sentinel], EXIT_WAIT_S)
        self._pipe.close()

    def _exit_code(self) -> int | None:
        with _polling:
            return self._process.exitcode

    def _receive(self, deadline_s: float) -> Any:
        """Return the worker's answer, or raise its error. A fatal one ends the worker."""
        try:
            answer = self._next_message(deadline_s)
        except BaseException:
            # After an interrupt too: a late answer would be taken for the next call's.
            self.close()
            raise
        if isinstance(answer, CallError):
            if answer.fatal:
                self.close()
            raise answer
        return answer

    def _next_message(self, deadline_s: float) -> Any:
        """Wait for a message, or raise an error that says how the worker hung or died."""
        if not wait([self._pipe, self._process.sentinel], deadline_s):
            raise CallError("hang", f"no answer in {deadline_s:.3g} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                return self._pipe.recv()
        wait([self._process.sentinel], EXIT_WAIT_S)
        code = self._exit_code()
        how = describe_exit(code)
        if code in OUTSIDE_EXITS:
            raise UnavailableError(f"a worker was stopped from outside ({how})")
        if code == -signal.SIGKILL:
            raise KilledError("out_of_memory", f"the worker died ({how})")
        raise CallError("crash", f"the worker died ({how})")


@functools.cache
def _context() -> Any:
    """The fork server's context, set to import the measuring worker and the kernels once."""
    # Workers fork from a server that has imported torch, which takes seconds. It must not import
    # Triton, which reads TRITON_INTERPRET then, or start CUDA, which does not survive a fork.
    modules = {type(kernel).__module__ for kernel in all_kernels()}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gemmtune.search.preload", *sorted(modules)])
    return context


def _serve(pipe: Connection, make_state: Callable[[], Any], environment: dict[str, str]) -> None:
    """Run a worker process: set it up, then answer calls until the pipe closes."""
    _die_with_the_tuner()
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    os.dup2(2, 1)  # the parent's standard output may be JSON
    # The server's environment is the parent's as it was when the first worker started.
    os.environ.clear()
    os.environ.update(environment)
    state = make_state()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            pipe.send(_answer(state, pipe.recv_bytes()))


def _die_with_the_tuner() -> None:
    """Have the operating system kill this process, however stuck, when the tuner's is gone.

    Our parent is the fork server, which exits once nobody holds its "alive" pipe open. It gives
    each child a copy of that pipe, so ours must be closed.
    """
    die_with_parent()
    os.close(vars(multiprocessing.forkserver)["_forkserver"]._forkserver_alive_fd)


def _answer(state: Any, request: bytes) -> Any:
    """Run one pickled call, and return its result or a `CallError` that classifies its failure."""
    try:
        method, args = pickle.loads(request)
        return method(state, *args)
    except CallError as error:
        return error
    except CompileError as error:
        return CallError("compile_error", first_line(error), fatal=False)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        reason = f"{type(error).__name__} at {where}: {first_line(error)}"
        # Torch's allocator refuses cleanly, so the GPU's context is still good.
        fatal = not isinstance(error, torch.OutOfMemoryError)
        return CallError("out_of_memory" if _is_out_of_memory(error) else "crash", reason, fatal)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator and the CUDA libraries raise a plain RuntimeError.
    phrases = ("out of memory", "allocate memory", "ALLOC_FAILED")
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or any(phrase in str(error) for phrase in phrases)
