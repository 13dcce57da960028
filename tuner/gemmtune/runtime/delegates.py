"""Which of a job's ranks speak to the daemon in the background, so that only a few do.

Each miss is reported by the first rank that has it. Ranks also fall into `REPORTERS` classes, by
number. The first of a class to run a site reports its traffic, for all of the class that run it.
"""

from collections.abc import Callable

from gemmtune.runtime.job_store import JobStore, SharingError

REPORTERS = 8  # so a job of one node reports whole, and a larger one from each place in a node


class Delegates:
    """Decides whether this rank reports a miss or a site's calls. Only one thread may use it.

    `store` gives the job's store, if this rank has joined one. Without `may_ask`, and where the
    store fails, the job's first `REPORTERS` ranks report for it.
    """

    def __init__(self, store: Callable[[], JobStore | None]) -> None:
        self._store = store
        self._weights: dict[str, int] = {}

    def reports_miss(self, problem: str, may_ask: bool) -> bool:
        """Whether this rank is the one to report the problem's miss."""
        store = self._store()
        if store is not None and may_ask:
            try:
                return store.claim(f"miss/{problem}")
            except SharingError:
                pass
        return store is None or store.member.rank < REPORTERS

    def weight(self, site: str, may_ask: bool) -> int:
        """For how many ranks this one reports the site's calls: 0 if another reports them."""
        store, known = self._store(), self._weights.get(site)
        if store is None or store.member.size <= REPORTERS or known == 0:
            return 1 if known is None else known
        if may_ask:
            share = f"share/{site}/{store.member.rank % REPORTERS}"
            try:
                if known is None:
                    store.tally(f"{share}/ranks")
                is_mine = known is not None or store.claim(share)
                known = self._weights[site] = max(store.tallied(f"{share}/ranks"), 1) * is_mine
            except SharingError:
                pass
        return int(store.member.rank < REPORTERS) if known is None else known
