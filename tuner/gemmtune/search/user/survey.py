"""Finding the configs of a user's kernel. Its code may fault or hang, so only workers run it."""

import dataclasses
import os
import threading

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load
from gemmtune.core.results import Candidate
from gemmtune.kernels.user import loading
from gemmtune.kernels.user.kernel import UserKernel
from gemmtune.search.limits import Limits
from gemmtune.search.measure.measurer import Measurer
from gemmtune.search.measure.worker import DeviceSession
from gemmtune.search.trials import TrialLog, passes
from gemmtune.search.worker_process import CallError, SetupError, Worker

MOST_DISAGREEMENTS = 16  # working configs, among which one must agree with the first
WITNESSES = 2
UNBUDGETED = 16  # configs that are tried, whatever the budget, to find one that works


def loaded_kernels() -> list[tuple[str, str]]:
    """The name and source digest of each kernel that a worker finds."""
    limit_s = Limits().setup_s
    worker = Worker(object, dict(os.environ), limit_s)
    try:
        return worker.call(_list_kernels, deadline_s=limit_s)
    except CallError as error:
        cause = "" if error.reason.startswith("cannot") else "cannot import the kernels: "
        raise InputError(cause + error.reason) from None
    finally:
        worker.close()


def survey(
    measurer: Measurer, log: TrialLog, stop: threading.Event
) -> tuple[UserKernel, list[Candidate]]:
    """Build the task's kernel and give it to the measurer. Also returns the listed configs."""
    task = log.task
    measurer.use(task.problem.site, task.loads)
    allowed = _allowed(measurer)
    kernel = UserKernel(tuple(allowed), task.loads[0].rows)
    if not allowed:
        raise SetupError("the kernel's space is empty, or its pruning leaves no config")
    assert task.problem.site.call is not None
    if task.problem.site.call.has_reference:
        working = _first_working(measurer, log, kernel, stop)
    else:
        working = _first_agreed(measurer, log, kernel, stop)
        kernel = dataclasses.replace(kernel, peer=working)
    if working is not None:
        # The first is measured whatever the budget, all of which one hang can take.
        kernel = dataclasses.replace(kernel, candidates=tuple(dict.fromkeys([working, *allowed])))
    measurer.adopt(kernel)
    return kernel, [candidate for candidate, is_listed in allowed.items() if is_listed]


def holds_at(
    measurer: Measurer, log: TrialLog, kernel: UserKernel, candidate: Candidate, edge: Load
) -> bool:
    """Verify a finalist on an edge load of its bucket, and log it if it fails.

    It passes if the kernel does not take that load: pruning drops it, or other configs fail too.
    """
    try:
        measurer.use(log.task.problem.site, [edge])
        allowed = _allowed(measurer)
        if candidate not in allowed or (kernel.peer and kernel.peer not in allowed):
            return True
        if (failure := _failure(measurer, candidate)) is None:
            return True
        others = [c for c in allowed if c in log.times_us and c != candidate]
        if all(_failure(measurer, other) for other in others[:WITNESSES]):
            return True
    except SetupError:  # the reference or the input builder refuses these rows
        return True
    reason = f"at {edge.rows} rows, {failure.reason}"
    log.add_failure(candidate, "final", failure.outcome, reason, load=edge)
    return False


def _first_working(
    measurer: Measurer, log: TrialLog, kernel: UserKernel, stop: threading.Event
) -> Candidate | None:
    """Find the first config that matches the reference, among the first `UNBUDGETED`."""
    measurer.adopt(kernel)
    for candidate in [c for c in kernel.candidates if c not in log.failures][:UNBUDGETED]:
        if stop.is_set():
            raise SetupError("stopped before the search")
        if candidate in log.times_us or passes(measurer, log, candidate, "search", log.task.loads):
            return candidate
    return None


def _first_agreed(
    measurer: Measurer, log: TrialLog, kernel: UserKernel, stop: threading.Event
) -> Candidate:
    """With no reference, find the first config that works, and check that another agrees.

    Jobs run it untuned and tuning must not change their results, so no majority overrules it.
    Raises `SetupError` if none works, or if all others disagree with it.
    """
    first, disagreements = None, []
    for candidate in kernel.candidates:
        if stop.is_set():
            raise SetupError("stopped before the search")
        measurer.adopt(kernel)
        if candidate in log.failures or not passes(
            measurer, log, candidate, "search", log.task.loads
        ):
            continue
        if first is None:
            first = candidate
            continue
        measurer.adopt(dataclasses.replace(kernel, peer=first))
        if (disagreement := _failure(measurer, candidate)) is None:
            return first
        disagreements.append(disagreement)
        if len(disagreements) >= MOST_DISAGREEMENTS:
            break
    if first is None:
        raise SetupError(f"no candidate works: {log.explain_failures()}")
    if disagreements:
        raise SetupError(
            f"no other config agrees with the first that works, {first.describe()} "
            f"({disagreements[0]}): give a reference"
        )
    return first


def _failure(measurer: Measurer, candidate: Candidate) -> CallError | None:
    try:
        measurer.verify(candidate, 0)
    except CallError as error:
        return error
    return None


def _allowed(measurer: Measurer) -> dict[Candidate, bool]:
    """Run `_prune` in the worker."""
    try:
        return measurer.ask(_prune)
    except CallError as error:
        raise SetupError(f"pruning the kernel's configs failed: {error}") from None


def _prune(session: DeviceSession) -> dict[Candidate, bool]:
    """Map each config that pruning leaves on every load to whether the user listed it."""
    kept: list[dict[Candidate, bool]] = []
    for expected in session.user_expected:
        definition, left = expected.definition, expected.unpruned()
        unlisted = definition.candidates.keys() - map(definition.candidate_of, definition.listed)
        kept.append({candidate: candidate not in unlisted for candidate in left})
    return {c: kept[0][c] for c in kept[0] if all(c in others for others in kept)}


def _list_kernels(state: object) -> list[tuple[str, str]]:
    try:
        return sorted({(definition.name, definition.source) for definition in loading.load()})
    except InputError as error:
        raise CallError("crash", str(error)) from None
