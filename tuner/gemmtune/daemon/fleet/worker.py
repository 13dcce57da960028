"""A worker's process: one `Tuner`, driven over the socket that is its standard input."""

import contextlib
import os
import queue
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from gemmtune.core.collector import import_for_good
from gemmtune.core.errors import GemmtuneError
from gemmtune.core.process import die_with_parent
from gemmtune.core.results import Trial
from gemmtune.daemon.fleet import messages
from gemmtune.daemon.fleet.messages import Ask, Done, Failed, Message, Open
from gemmtune.daemon.fleet.store_proxy import StoreProxy
from gemmtune.kernels.user.loading import any_to_load
from gemmtune.search.limits import Limits
from gemmtune.search.protocols import TrialStore, TunerLike

BEAT_S = 1.0
NICENESS = 5  # where CPUs are short, lookups come first

MakeTuner = Callable[[TrialStore, Open, Callable[[Trial], None]], TunerLike]


def real_tuner(store: TrialStore, request: Open, on_trial: Callable[[Trial], None]) -> TunerLike:
    import_for_good("gemmtune.search.tuner")
    from gemmtune.search.tuner import Tuner

    limits = Limits(share_gpu=request.share_gpu, tuners=request.tuners)
    return Tuner(store, request.device, on_trial=on_trial, limits=limits)


def _user_kernels(modules: tuple[str, ...]) -> list[tuple[str, str]]:
    """Load users' kernels from the modules, and return their names and source digests."""
    os.environ["GEMMTUNE_KERNELS"] = ",".join(modules)  # for the tuner's own workers
    if not any_to_load():
        return []
    from gemmtune.search.user.survey import loaded_kernels

    return loaded_kernels()


def main(make_tuner: MakeTuner = real_tuner) -> None:
    """Serve the daemon's requests until it closes the socket."""
    # The socket's end is noticed only while the interpreter runs. This also ends a stuck process.
    die_with_parent()
    os.nice(NICENESS)
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # no child may keep the socket open
    _Session(pipe, make_tuner).run()


class _Session:
    """The worker's side of the conversation with the daemon.

    One thread carries out the requests in order, while another listens for `Stop` and for replies.
    """

    def __init__(self, pipe: Connection, make_tuner: MakeTuner) -> None:
        self._pipe, self._make_tuner = pipe, make_tuner
        self._sending = threading.Lock()
        self._requests: queue.Queue[tuple[Message, threading.Event] | None] = queue.Queue()
        self._replies: queue.Queue[Done | Failed] = queue.Queue()
        self._opened = contextlib.ExitStack()
        self._tuner: TunerLike

    def run(self) -> None:
        """Carry out and answer each request, until the listener ends the session."""
        threading.Thread(target=self._listen, name="listener", daemon=True).start()
        with self._opened:
            while item := self._requests.get():
                try:
                    answer = self._carry_out(*item)
                except Exception as error:
                    if not isinstance(error, GemmtuneError):
                        traceback.print_exc()
                    answer = Failed.of(error)
                self._requests.task_done()
                if not isinstance(item[0], messages.Prefetch):
                    self._send(answer)

    def _carry_out(self, request: Message, stop: threading.Event) -> Message:
        match request:
            case messages.Import():
                return Done(_user_kernels(request.modules))
            case Open():
                tuner = self._make_tuner(self._store(request.database), request, self._send)
                self._tuner = self._opened.enter_context(contextlib.closing(tuner))
                return tuner.target
            case messages.Tune():
                return self._tuner.tune(request.task, request.budget_s, stop)
            case messages.Prefetch():
                self._tuner.prefetch(request.tasks)
            case messages.Check():
                self._tuner.require_device()
            case messages.Release():
                self._tuner.release()
        return Done()

    def _store(self, url: str | None) -> TrialStore:
        if url is None:
            return StoreProxy(self._ask)
        from gemmtune.db.store import Store

        return self._opened.enter_context(Store(url, check=False))  # the daemon has

    def _ask(self, ask: Ask) -> Done | Failed:
        self._send(ask)
        return self._replies.get()

    def _send(self, message: Message) -> None:
        frame = messages.encode(message)
        with self._sending, contextlib.suppress(ConnectionError):
            self._pipe.send_bytes(frame)

    def _listen(self) -> None:
        """Route incoming messages until the socket closes, and then end the session."""
        stop = threading.Event()
        try:
            while True:
                message = self._next_message()
                if isinstance(message, messages.Stop):
                    stop.set()
                elif isinstance(message, Done | Failed):
                    self._replies.put(message)
                else:
                    stop = threading.Event()  # a late `Stop` must not reach the next task
                    self._requests.put((message, stop))
        except GemmtuneError as error:
            self._send(Failed.of(error))
        except (EOFError, ConnectionError):
            pass
        finally:
            if self._requests.unfinished_tasks:
                os._exit(1)  # nobody is left to take the result, and our workers die with us
            self._requests.put(None)

    def _next_message(self) -> Message:
        """Wait for a message, and send heartbeats meanwhile if a request is running."""
        while not self._pipe.poll(BEAT_S):
            if self._requests.unfinished_tasks:
                self._send(messages.Beat())
        return messages.decode(self._pipe.recv_bytes())


if __name__ == "__main__":
    main()
