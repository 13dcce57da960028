"""Misses, for a daemon that has several targets: each is judged against the one that fits it."""

import threading
from collections.abc import Callable, Sequence

from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, LookupResponse
from gemmtune.daemon.misses import Misses, cannot_tune

MAX_TRUSTED = 64  # clients' targets that are told apart while the workers start


def closest(ours: Sequence[Target], theirs: Target) -> Target:
    """The first of our targets that can tune for a client, or else the one that comes nearest."""
    return min(ours, key=lambda t: (cannot_tune(t, theirs) is not None, t.device != theirs.device))


class RoutedMisses:
    """Keeps a `Misses` for each of `targets` and, until they are known, for each client's."""

    def __init__(self, make: Callable[[], Misses], targets: Callable[[], list[Target]]) -> None:
        self._make, self._targets = make, targets
        self._choosing = threading.Lock()
        self._started = False
        self._by_target: dict[Target, Misses] = {}

    def set_target(self, target: Target) -> None:
        with self._choosing:
            trusting = {} if self._started else self._by_target
            self._started, self._by_target = True, {}
        for theirs, misses in trusting.items():
            misses.set_target(closest(self._targets(), theirs))

    def queue(self, request: LookupRequest, response: LookupResponse) -> LookupResponse:
        if all(answer.hit for answer in response.answers):
            return response
        return self._misses_for(request.target).queue(request, response)

    def _misses_for(self, theirs: Target) -> Misses:
        with self._choosing:
            target = closest(self._targets(), theirs) if self._started else theirs
            if target not in self._by_target:
                if not self._started and len(self._by_target) >= MAX_TRUSTED:
                    return next(iter(self._by_target.values()))
                self._by_target[target] = self._make()
                if self._started:
                    self._by_target[target].set_target(target)
            return self._by_target[target]
