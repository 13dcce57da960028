"""The winners that this process runs.

A site's winners are read when it is first seen, once for all the job's ranks. After that they
change only in `refresh`, because kernels differ in their last bits, and a recomputed activation
must equal the first. Only a process that has no peers, and has never trained, refreshes by itself.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gemmtune.core import settings
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import UnsupportedError, first_line
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import LIBRARY, Device
from gemmtune.core.wire import Query, Solved
from gemmtune.kernels import registry
from gemmtune.kernels.contract import Launch
from gemmtune.runtime import async_compile, distributed, first_load, replays, reporting
from gemmtune.runtime.async_compile import Need, Outcome
from gemmtune.runtime.client import Client
from gemmtune.runtime.devices import device_spec
from gemmtune.runtime.job_store import SharingError
from gemmtune.runtime.lookups import Lookups, Wanted
from gemmtune.runtime.refresh import Switch
from gemmtune.runtime.sampling import Meter
from gemmtune.runtime.selection import (
    LoadedKernels,
    blocked_at,
    candidates_for,
    choose,
    load_kernels,
    runnable,
    start_compiles,
)
from gemmtune.runtime.served import Served, name_of
from gemmtune.runtime.staging import SiteState
from gemmtune.torch_compat import inside_autograd, on_new_world

DATABASE_POLL_S = 10.0  # in a forked worker that has no daemon to hear of blocks from

LaunchFor = Callable[[Site, int, torch.device, str | None], Launch]
# Answers in place of `launch_for`, which it gets as its first argument.
LaunchHook = Callable[[LaunchFor, Site, int, torch.device, str | None], Launch]


@dataclass(frozen=True, eq=False)
class Plans:
    """What `launch.py` and the modules of repeats have worked out from the winners."""

    launches: dict[Hashable, Any] = field(default_factory=dict)
    repeats: dict[Hashable, Any] = field(default_factory=dict)
    dense: dict[Hashable, Any] = field(default_factory=dict)
    layers: dict[Hashable, Any] = field(default_factory=dict)
    gemvs: dict[Hashable, Any] = field(default_factory=dict)


# Replaced, never cleared, when the winners change: a plan made meanwhile goes with the old ones.
plans = Plans()

_hook: LaunchHook | None = None
_lock = threading.RLock()
_target_for = functools.cache(registry.target_for)


class Table:
    """One rank's sites, and what each runs. This module's functions use the process's table."""

    def __init__(
        self, member: Callable[[], distributed.Member | None] = distributed.member
    ) -> None:
        self.states: dict[str, SiteState] = {}
        self.client = Client()
        self.lookups = Lookups(self.client, member)
        self.switch = Switch(self.states, self.client, self.lookups)
        self.reporter = reporting.Reporter(
            self.client, self._heard, self.refreshes_by_itself, self.lookups.joined
        )
        self.by_itself = True  # until this process trains, or calls `refresh`
        self.keeps_winners = False  # it was forked from one that had, so it only follows blocks
        self.is_inherited = False  # it was forked, and has not yet asked what is blocked since
        self._meters: dict[str, dict[int, Meter]] = {}  # by site; they outlast its state
        self.unmetered = False  # a call was planned while nobody wanted to know
        self.outdated_graphs = False  # by a switch that no `refresh` has told of

    def states_for(self, sites: Wanted, spec: Device) -> list[SiteState]:
        """The state of each site. Those that are new to the job take one request in all."""
        target, states = _target_for(spec), self.states
        new = {name: s for s in sites if (name := name_of(s[0], target)) not in states}
        self.lookups.look_up(list(new.values()), target)
        for name, (site, rows) in new.items():
            served = self.lookups.sites[name]
            winners = runnable(site, spec, served.winners, self.client.warn)
            reported = {bucket_of(served.rows)} if served.queued else set()
            meters = self._meters.setdefault(name, {})
            states[name] = SiteState(site, target, served, winners, rows or 1, reported, {}, meters)
        return [states[name_of(site, target)] for site, _ in sites]

    def choice_for(
        self, site: Site, rows: int, spec: Device, family: str | None = None
    ) -> tuple[Candidate, bool]:
        """The candidate that a call would run, and whether it is a winner."""
        bucket, (state,) = bucket_of(rows), self.states_for([(site, rows)], spec)
        for (_, loaded_family), kernels in state.loaded.items():
            if loaded_family == family and bucket in kernels.choices:
                return kernels.choices[bucket]
        return choose(site, bucket, spec, family, state.winners, state.blocked)

    def kernels_for(
        self, state: SiteState, device: torch.device, family: str | None
    ) -> LoadedKernels:
        """The site's loaded kernels. At its first call, the ranks agree on what loads."""
        if (device, family) in state.loaded:
            return state.loaded[device, family]
        site, winners, blocked = state.site, state.winners, state.blocked
        stage, warn = self.switch.stage, self.client.warn
        kernels: LoadedKernels | None = None

        def load() -> LoadedKernels:
            nonlocal kernels
            broken = stage.broken_at(state)
            if kernels is None or kernels.runs_any(broken):
                kernels = load_kernels(
                    site, device, family, winners, warn, kernels, blocked, broken
                )
            return kernels

        if (store := self.lookups.joined()) and _needs_vote(state, family):
            name, waits = f"{state.name}/{family}", bool(winners)
            try:
                for broken in first_load.verdicts(store, name, load, waits):
                    stage.broken |= {(state.name, key) for key in broken}
                    warn("winner load", f"kernels for {site.describe()} do not load on every rank")
            except SharingError as error:
                self.lookups.warn_of_store(error)
            if load().passed_over - stage.broken_at(state):
                self.client.warn_once(
                    "split",
                    f"other ranks had begun to run a kernel for {site.describe()} that this one "
                    "cannot load, so results may differ in their last bits; refresh() mends that, "
                    "unless GEMMTUNE_SNAPSHOT is set",
                )
        state.loaded[device, family] = load()
        return state.loaded[device, family]

    def start_afresh(self) -> None:
        """Forget the sites, so that a new process group's ranks look them up together."""
        self.states.clear()
        self.lookups.forget()
        self.switch.discard()
        self.switch.stage.broken.clear()  # or only some ranks would know of them

    def refreshes_by_itself(self) -> bool:
        has_no_peers = self.by_itself and (distributed.is_alone() or distributed.is_worker())
        return has_no_peers and not (self.client.is_pinned or distributed.serves())

    def look_for_news(self, patient: bool) -> None:
        """Ask for the latest winners and blocks, for a later call to switch to."""
        takes_winners = distributed.is_alone() and settings.daemon_url() and not self.keeps_winners
        update = self.switch.propose(patient=patient, blocks_only=not takes_winners)
        with _lock:
            held = self.lookups.sites
            if update.outcome.answered and self.refreshes_by_itself():
                self.switch.pending = update
                self.reporter.sample_next_calls()
                # Samples come after a launch. With no plan, a call switches before it.
                if any(site.blocked != held[name].blocked for name, site in update.sites.items()):
                    drop_plans()

    def _heard(self, stamp: int) -> None:
        if self.refreshes_by_itself() and self.switch.is_behind(stamp):
            self.look_for_news(patient=True)


_table = Table()


def launch_for(site: Site, rows: int, device: torch.device, family: str | None) -> Launch:
    """The launcher of a call. Only a site's first call on a device may wait."""
    if _hook is not None:
        return _hook(_launch_for, site, rows, device, family)
    return _launch_for(site, rows, device, family)


@contextlib.contextmanager
def launch_hook(hook: LaunchHook) -> Iterator[None]:
    """Let validation see or wrap every launcher that this process uses within the block.

    The hook runs when a call is planned, not on each launch. Plans are dropped on entry and exit.
    """
    global _hook
    outer, _hook = _hook, hook
    drop_plans()
    try:
        yield
    finally:
        _hook = outer
        drop_plans()


def is_hooked() -> bool:
    """Whether launchers may be wrapped, so that each call must go through them."""
    return _hook is not None


def drop_plans() -> None:
    """Have the next call of each kind plan again, with the winners and the settings of then."""
    global plans
    plans = Plans()


def _launch_for(site: Site, rows: int, device: torch.device, family: str | None) -> Launch:
    """Look the site up and load its kernels if need be, and report a miss."""
    if rows > MAX_SIZE:
        raise UnsupportedError(f"{rows} rows are more than {MAX_SIZE}: split the call")
    if inside_autograd():
        _table.by_itself = False
    _switch_by_itself()
    bucket, spec = bucket_of(rows), device_spec(device)
    state = _table.states.get(name_of(site, _target_for(spec)))
    kernels = state.loaded.get((device, family)) if state else None
    if state is None or kernels is None:
        with _lock:
            (state,) = _table.states_for([(site, rows)], spec)
            kernels = _table.kernels_for(state, device, family)
    _report_if_missed(state, rows)
    return kernels.launch(bucket)


def winner_for(site: Site, rows: int, device: torch.device) -> Candidate | None:
    """The winner of a user's kernel, which serves only the bucket that it was checked on."""
    if inside_autograd():
        _table.by_itself = False
    with _lock:
        _switch_by_itself()
        (state,) = _table.states_for([(site, rows)], device_spec(device))
    _report_if_missed(state, rows)
    return state.winners.get(bucket_of(rows))


def blocked_for(site: Site, rows: int, device: torch.device) -> frozenset[Candidate]:
    """The configs of a user's kernel that must not run on this call's problem."""
    with _lock:
        (state,) = _table.states_for([(site, rows)], device_spec(device))
    return blocked_at(bucket_of(rows), state.blocked)


def meter_for(site: Site, rows: int, device: torch.device) -> Meter | None:
    """The counter of a problem's calls, or `None` if there is no daemon and no record."""
    state = _table.states.get(name_of(site, _target_for(device_spec(device))))
    if state is None or not reporting.is_wanted():
        _table.unmetered = True
        return None
    meter = Meter(site, state.target, rows)
    if (known := state.meters.setdefault(bucket_of(rows), meter)) is meter:
        _table.reporter.watch(meter)
    return known


def sample(meter: Meter, a: Tensor, b: Tensor, offs: Tensor | None) -> None:
    sample_rows(meter, rows_of(meter.site, a, b), offs, a.is_cuda)


def sample_rows(meter: Meter, rows: int, offs: Tensor | None, on_gpu: bool) -> None:
    """Sample a call's load after its launch, and switch kernels if an update is pending."""
    table = _table
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return
    if inside_autograd():
        table.by_itself = False
    try:
        table.reporter.sample(meter, rows, offs)
    except RuntimeError as error:  # pinned memory may have run out
        meter.due = MAX_SIZE << 32
        _warn_of_sampling(error)
    if table.switch.pending and _lock.acquire(blocking=False):
        try:
            _switch_by_itself()
        finally:
            _lock.release()


def puts_off_sample(meter: Meter) -> bool:
    """Whether a call that is due may skip `sample`, which would only make a later one due."""
    is_asked_for = meter.due == 0 or _table.switch.pending
    return not is_asked_for and _table.reporter.sampler.puts_off(meter)


def captured(slot: replays.Slot, meter: Meter | None, rows: int, offs: Tensor | None) -> bool:
    """Whether a call went into a CUDA graph, whose replays then count in its place."""
    if slot.device.type != replays.DEVICE_TYPE or (capture := replays.current()) is None:
        return False
    if inside_autograd():
        _table.by_itself = False
    capture.kernels[slot] = _running(slot)
    if meter is not None:
        capture.note(meter, rows, offs)
    return True


def sample_replay(capture: replays.Capture) -> None:
    try:
        _table.reporter.sampler.sample_replay(capture)
    except RuntimeError as error:
        capture.due = MAX_SIZE << 32
        _warn_of_sampling(error)


def _warn_of_sampling(error: Exception) -> None:
    _table.client.warn_once(
        "sample", f"cannot sample offsets ({first_line(error)}); tuning will lack these loads"
    )


def rows_of(site: Site, a: Tensor, b: Tensor) -> int:
    axis = site.row_axis
    if axis == "k":
        return a.shape[-1] if site.routed == "b" else b.shape[-2]
    return b.shape[-1] if axis == "n" else a.shape[-2] * (site.top_k or 1)


def announce(sites: Sequence[tuple[Site, int | None, str | None]], spec: Device) -> None:
    """Look up a graph's sites in one request, and start to compile their kernels.

    Each comes with its row count, unless that depends on the data, and its forced family.
    """
    with _lock:
        states = _table.states_for([(site, rows) for site, rows, _ in sites], spec)
    for state, (site, rows, family) in zip(states, sites, strict=True):
        if rows is not None:
            _report_if_missed(state, rows)
        candidates = candidates_for(site, spec, family, state.winners, state.blocked)
        start_compiles(site, candidates, spec, Need.SOON)
        for candidate in candidates:
            async_compile.import_loader(candidate.family)


def compile_ahead(
    sites: Sequence[Site], rows: int | None, family: str | None, spec: Device, need: Need
) -> list[Outcome]:
    """Start to compile what these sites will load. They count as run only from their first calls.

    They are looked up in one request, unless they may never run: those get their defaults.
    """
    target, started = _target_for(spec), []
    with _lock:
        if need is not Need.PERHAPS:
            _table.lookups.look_up([(site, rows) for site in sites], target)
        known = _table.lookups.sites
    for site in sites:
        served = known.get(name_of(site, target)) or Served(site, target, rows or 1)
        winners = runnable(site, spec, served.winners, lambda *_: None)  # its first call warns
        candidates = candidates_for(site, spec, family, winners, served.blocked)
        started += start_compiles(site, candidates, spec, need)
    return started


def expect(site: Site, solved: Solved, spec: Device) -> None:
    """Tell the daemon of an announced site's constraints, and the size that they give."""
    state = _table.states.get(name_of(site, _target_for(spec)))
    if state and bucket_of(solved.rows) not in state.winners:
        _table.reporter.expect(state.target, site, solved)


def choice_for(
    site: Site, rows: int, device: Device | torch.device, family: str | None = None
) -> tuple[Candidate, bool]:
    """What a call would run, and whether that is a winner, of its own bucket or of a near one."""
    spec = device if isinstance(device, Device) else device_spec(device)
    with _lock:
        return _table.choice_for(site, rows, spec, family)


def refresh(group: Any = None, *, wait: bool = False) -> bool:
    """Switch to the latest winners, and away from blocked kernels. Call it between steps.

    Under `torch.distributed`, every rank of the group calls it at the same step, and all switch
    together or none does. They agree through torch's store, so it runs no collective and waits for
    no GPU. If a rank does not call it, the others wait up to 10 s, warn, and switch nothing.

    Args:
        group: A process group or a device mesh. The default is the world.
        wait: Wait for new kernels to compile. Otherwise they compile in the background, and a later
            call switches to them. The replacement of a blocked kernel is always waited for.

    Returns:
        Whether what any rank of the group runs has changed. If so, capture CUDA graphs again: a
        warning names the problems at which a graph still replays the former kernel.

    Raises:
        InputError: If `group` is neither a process group nor a device mesh.

    Example:
        >>> for step in range(2):
        ...     y = gemmtune.mm(torch.ones(4, 8), torch.ones(8, 8))
        ...     switched = gemmtune.refresh()  # on every rank
    """
    members = distributed.ranks_in(group)
    if members is not None and distributed.rank() not in members:
        return False
    with _lock:
        _table.by_itself = False
        if _table.unmetered and reporting.is_wanted():  # a daemon has been named since
            _table.unmetered = False
            drop_plans()
        _table.reporter.start()
        if switched := _table.switch.refresh(members, wait, distributed.lacks_store()):
            _after_switch()
        untold, _table.outdated_graphs = _table.outdated_graphs, False
        return switched or (untold and distributed.is_alone() and bool(replays.outdated(_running)))


def site_states() -> list[SiteState]:
    """The sites that this process has met."""
    return list(_table.states.values())


def stamp() -> int | None:
    """The moment as of which this process's lookups are answered."""
    return _table.client.stamp


def clear() -> None:
    """Forget every site, and any failure to look one up."""
    global _table
    with _lock:
        _table.reporter.close()
        _table = Table()
        drop_plans()


def _switch_by_itself() -> None:
    """Carry out a pending update, in a process that does not call `refresh`."""
    if _table.is_inherited:
        with _lock:
            if _table.is_inherited:
                _begin_as_worker()
    if _table.switch.pending and _table.refreshes_by_itself():
        with _lock:
            if _table.switch.advance():
                _after_switch()


def _after_switch() -> None:
    """Plan calls anew, and say if a CUDA graph would gain from being captured again."""
    drop_plans()
    if outdated := replays.outdated(_running):
        _table.outdated_graphs = True
        first, *others = outdated
        _table.client.warn_once(
            "graphs",
            f"a CUDA graph replays the former kernel at {first.site.describe(first.bucket)}"
            + (f" and {len(others)} more problems" if others else "")
            + "; capturing it again, whenever refresh() returns true, gains the latest winners",
        )


def _running(slot: replays.Slot) -> Candidate | None:
    """The kernel that is loaded for the slot or, for a user's kernel, its winner."""
    state = _table.states.get(name_of(slot.site, _target_for(device_spec(slot.device))))
    if state is None or slot.site.call:
        return state.winners.get(slot.bucket) if state else None
    kernels = state.loaded.get((slot.device, slot.family))
    choice = kernels.choices.get(slot.bucket) if kernels else None
    return choice[0] if choice else None


def _begin_as_worker() -> None:
    """Ask for blocks at a forked worker's first call, which may come long after the fork."""
    _table.is_inherited = False
    if not _table.refreshes_by_itself():
        return
    _table.look_for_news(patient=False)
    if not settings.daemon_url():
        threading.Thread(target=_poll, args=(_table,), name="gemmtune-poll", daemon=True).start()


def _poll(table: Table) -> None:
    """Ask the database for blocks regularly, in a worker that has no daemon to hear from."""
    while True:
        time.sleep(DATABASE_POLL_S)
        if table is not _table or not table.refreshes_by_itself():
            return
        table.look_for_news(patient=True)


def _needs_vote(state: SiteState, family: str | None) -> bool:
    """Whether this is the site's first load on this rank, and of more than the library."""
    if any(loaded == family for _, loaded in state.loaded):
        return False
    spec = state.target.device
    wanted = candidates_for(state.site, spec, family, state.winners, state.blocked)
    return any(candidate.family != LIBRARY for candidate in wanted)


def _report_if_missed(state: SiteState, rows: int) -> None:
    bucket = bucket_of(rows)
    if bucket not in state.reported and bucket not in state.winners:
        state.reported.add(bucket)
        _table.reporter.miss(state.target, Query(state.site, rows))


def _after_fork() -> None:
    """Replace the locks and threads, which a forked child cannot share with its parent."""
    global _lock
    _lock = threading.RLock()  # a thread that no longer exists may hold the old one
    _table.client.forget_threads()
    _table.switch.discard()
    _table.reporter.forget_threads()
    # The parent's `refresh` does not reach a worker, which must therefore hear of blocks itself.
    _table.keeps_winners |= not _table.by_itself
    _table.by_itself = _table.is_inherited = True
    drop_plans()


def _after_new_world() -> None:
    with _lock:
        _table.lookups.leave()
        if distributed.is_rank():
            _table.start_afresh()
            drop_plans()


os.register_at_fork(after_in_child=_after_fork)
on_new_world(_after_new_world)
if torch.version.cuda:
    replays.watch(torch.cuda.CUDAGraph, sample_replay)
atexit.register(lambda: _table.reporter.finish())
