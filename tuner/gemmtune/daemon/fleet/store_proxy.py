"""Access to the daemon's store, for a worker that cannot open the database itself."""

from collections.abc import Callable
from typing import Any, get_type_hints

from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Trial, Winner
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.daemon.fleet.messages import Ask, Done, Failed
from gemmtune.search.protocols import TrialStore

_SIGNATURES = {
    name: get_type_hints(method) for name, method in vars(TrialStore).items() if name[0] != "_"
}


class StoreProxy:
    """A `TrialStore` in the worker, which forwards each call to the daemon and waits."""

    def __init__(self, ask: Callable[[Ask], Done | Failed]) -> None:
        self._ask = ask

    def add_trial(self, trial: Trial) -> None:
        self._call("add_trial", trial)

    def trials(self, problem: Problem, target: Target) -> list[Trial]:
        return self._call("trials", problem, target)

    def promote(self, winner: Winner) -> None:
        self._call("promote", winner)

    def winner(self, problem: Problem, target: Target) -> Winner | None:
        return self._call("winner", problem, target)

    def earlier_winner(self, problem: Problem, target: Target) -> Winner | None:
        return self._call("earlier_winner", problem, target)

    def site_winners(self, site: Site, target: Target) -> list[Winner]:
        return self._call("site_winners", site, target)

    def recent_winners(self) -> list[Winner]:
        return self._call("recent_winners")

    def _call(self, method: str, *arguments: object) -> Any:
        reply = self._ask(Ask(method, tuple(map(to_data, arguments))))
        if isinstance(reply, Failed):
            raise reply.error()
        return from_data(_SIGNATURES[method]["return"], reply.value)


def answer(store: TrialStore, ask: Ask) -> Done | Failed:
    """Carry out a worker's call on the daemon's store."""
    *kinds, _ = _SIGNATURES[ask.method].values()
    try:
        arguments = [from_data(kind, data) for kind, data in zip(kinds, ask.arguments, strict=True)]
        return Done(to_data(getattr(store, ask.method)(*arguments)))
    except (StoreError, InputError) as error:
        return Failed.of(error)
