"""The daemon's side of a conversation with one worker."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gemmtune.core.results import Trial
from gemmtune.daemon.fleet import messages, store_proxy
from gemmtune.daemon.fleet.messages import Message
from gemmtune.daemon.fleet.transport import Link, LostError
from gemmtune.search.protocols import TrialStore

POLL_S = 0.1
SILENCE_S = 120.0  # a worker beats every second, except while it loads a large library

T = TypeVar("T")


class WorkerClient:
    """Sends requests to a worker, one at a time. After a `LostError` it is closed and `lost`."""

    def __init__(self, link: Link, store: TrialStore, on_trial: Callable[[Trial], None]) -> None:
        self.lost = False
        self._link, self._store, self._on_trial = link, store, on_trial

    def tell(self, message: Message) -> None:
        """Send a message without waiting for an answer."""
        try:
            self._link.send(messages.encode(message))
        except LostError:
            self.close()
            raise

    def request(self, message: Message, kind: type[T], stop: threading.Event | None = None) -> T:
        """Send a request, and return the worker's answer or raise its error.

        Setting `stop` asks a `Tune` to end early. During any other request, it closes the worker.
        """
        self.tell(message)
        try:
            answer = self._answer(message, stop)
        except BaseException:
            self.close()  # a late answer would be taken for the next request's
            raise
        if isinstance(answer, messages.Failed):
            raise answer.error()
        assert isinstance(answer, kind), f"{answer} does not answer {message}"
        return answer

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            self._link.close()

    def _answer(self, request: Message, stop: threading.Event | None) -> Message:
        """Wait for the answer, and handle the trials and store calls that come before it."""
        heard = time.monotonic()
        while True:
            if stop and stop.is_set():
                if not isinstance(request, messages.Tune):
                    raise LostError("the daemon is stopping")
                self.tell(messages.Stop())
                stop = None
            if (frame := self._link.receive(POLL_S)) is None:
                if time.monotonic() - heard > SILENCE_S:
                    raise LostError(f"the worker said nothing for {SILENCE_S:g} s")
                continue
            match message := messages.decode(frame):
                case Trial():
                    self._on_trial(message)
                case messages.Ask():
                    self.tell(store_proxy.answer(self._store, message))
                case messages.Beat():
                    pass
                case _:
                    return message
            heard = time.monotonic()
