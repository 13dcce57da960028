"""Running a validation that was claimed from the queue, and acting on its verdict."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator, Sequence

from gemmtune.core.errors import GemmtuneError, StoreError, first_line
from gemmtune.core.results import Winner
from gemmtune.core.target import Target
from gemmtune.daemon.validation.bisection import Bisection
from gemmtune.daemon.validation.launch import Launcher, StoppedError
from gemmtune.db import jobs, queue, validations
from gemmtune.db.database import Database
from gemmtune.db.stale_winners import REGRESSION
from gemmtune.db.store import Store
from gemmtune.db.validations import Validation, Verdict
from gemmtune.validate.sites.findings import Subject
from gemmtune.workloads.loads import synthetic_task

_COMPARED = 20  # earlier validations

log = logging.getLogger(__name__)


def run(
    store: Store,
    validation: Validation,
    worker: str,
    target: Target,
    launcher: Launcher,
    stop: threading.Event,
) -> None:
    """Run a validation that `worker` has claimed. If `stop` is set, it goes back to the queue."""
    database = store.database
    try:
        with _lease_kept(store, validation, worker):
            scope = validations.scope(database, validation, target)
            bisection = Bisection(
                dataclasses.replace(launcher, blocks=tuple(scope.blocks)),
                scope.winners,
                stop,
                functools.partial(_with_loads, database),
                functools.partial(validations.mark, database),
            )
            verdict = bisection.verdict(validation.workloads, scope.due)
    except StoppedError:
        validations.put_back(database, validation.id, worker)
        return
    except StoreError:
        raise  # it comes back when its lease runs out
    except (GemmtuneError, OSError) as error:
        verdict = Verdict("error", first_line(error))
    for winner in verdict.blocked:
        store.block(winner, f"validation {validation.id} failed: {verdict.cause}")
    validations.finish(database, validation.id, worker, verdict)
    fields = {"event": "validation_ended", "validation": validation.id, "state": verdict.state}
    level = logging.INFO if verdict.state == "passed" else logging.WARNING
    summary = verdict.cause or f"{verdict.ran} of {verdict.winners} winners ran"
    log.log(level, "validation %d: %s", validation.id, summary, extra=fields)
    _warn_if_slower(store, validation, verdict)


def _with_loads(database: Database, winners: Sequence[Winner]) -> list[Subject]:
    """Pair each winner with the loads that it was tuned on, or else with a synthetic one."""
    tuned = jobs.latest_tasks(database, [winner.problem for winner in winners])
    return [
        Subject(w, (tuned.get(w.problem) or synthetic_task(w.problem.site, w.problem.bucket)).loads)
        for w in winners
    ]


def _warn_if_slower(store: Store, validation: Validation, verdict: Verdict) -> None:
    """Log a regression if the step's speed-up has fallen since the last like validation."""
    earlier = (
        it.verdict.step_speedup
        for it in validations.recent(store.database, _COMPARED, validation.id)
        if it.verdict and it.workloads == validation.workloads
    )
    before, now = next(filter(None, earlier), None), verdict.step_speedup
    if before and now and before > REGRESSION * now:
        fields = {"event": "regression", "validation": validation.id}
        log.warning("a step is %.2fx as fast as torch's, and was %.2fx", now, before, extra=fields)


@contextlib.contextmanager
def _lease_kept(store: Store, validation: Validation, worker: str) -> Iterator[None]:
    """Renew the validation's lease in the background while the block runs."""
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(queue.LEASE_S / 10):
            with contextlib.suppress(StoreError):
                validations.renew(store.database, validation.id, worker)

    thread = threading.Thread(target=renew, name="validation lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
