"""The winners that this process runs.

A site's winners are read when it is first seen, once for all the job's ranks. After that they
change only in `refresh`, because kernels differ in their last bits, and a recomputed activation
must equal the first. Only a lone process that has never trained refreshes by itself.
"""

import atexit
import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import UnsupportedError, first_line
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.core.wire import Query, Solved
from gemmtune.kernels import registry
from gemmtune.kernels.contract import Launch
from gemmtune.runtime import ahead, ranks, reporting
from gemmtune.runtime.client import Client
from gemmtune.runtime.devices import model_of
from gemmtune.runtime.lookups import Lookups, Wanted
from gemmtune.runtime.menu import Menu, blocked_at, candidates_for, choose, load_menu, runnable
from gemmtune.runtime.sampling import Meter
from gemmtune.runtime.served import name_of
from gemmtune.runtime.staging import Record
from gemmtune.runtime.switching import Switch
from gemmtune.torch_compat import inside_autograd

# A launch, its quicker forms by the shape of `a`, the GPU that must be current, and the meter.
Plan = tuple[Launch, dict[torch.Size, Launch], int | None, Meter | None]

# The call path's cache. It is derived from the records, so it is replaced whenever they change.
plans: dict[Hashable, Plan] = {}

_lock = threading.RLock()
_target_for = functools.cache(registry.target_for)


class Table:
    """One rank's sites, and what each runs. The functions below lock and use this process's."""

    def __init__(self, member: Callable[[], ranks.Member | None] = ranks.member) -> None:
        self.records: dict[str, Record] = {}
        self.client = Client()
        self.lookups = Lookups(self.client, member)
        self.switch = Switch(self.records, self.client, self.lookups)
        self.reporter = reporting.Reporter(
            self.client, self._heard, self.refreshes_by_itself, self.lookups.joined
        )
        self.by_itself = True  # until the job trains, or calls `refresh`
        self.unmetered = False  # a call was planned while nobody wanted to know

    def records_for(self, sites: Wanted, model: Device) -> list[Record]:
        """The sites' records. Those that are new to the job take one request."""
        target, records = _target_for(model), self.records
        new = {name: s for s in sites if (name := name_of(s[0], target)) not in records}
        self.lookups.look_up(list(new.values()), target)
        for name, (site, rows) in new.items():
            served = self.lookups.sites[name]
            winners = runnable(site, model, served.winners, self.client.warn)
            reported = {bucket_of(served.rows)} if served.queued else set()
            records[name] = Record(site, target, served, winners, rows or 1, reported)
        return [records[name_of(site, target)] for site, _ in sites]

    def choice_for(
        self, site: Site, rows: int, model: Device, family: str | None = None
    ) -> tuple[Candidate, bool]:
        bucket, (record,) = bucket_of(rows), self.records_for([(site, rows)], model)
        for (_, loaded_family), menu in record.menus.items():
            if loaded_family == family and bucket in menu.choices:
                return menu.choices[bucket]
        return choose(site, bucket, model, family, record.winners, record.blocked)

    def refreshes_by_itself(self) -> bool:
        return self.by_itself and ranks.is_alone() and not self.client.is_pinned

    def _heard(self, stamp: int) -> None:
        if self.refreshes_by_itself() and self.switch.is_behind(stamp):
            plan = self.switch.propose(patient=True)
            with _lock:
                if plan.outcome.answered and self.by_itself:
                    self.switch.pending = plan
                    self.reporter.sample_next_calls()
                    # Samples come after a launch. With no plan, a call switches before it.
                    held = self.lookups.sites
                    _drop_plans(any(s.blocked != held[n].blocked for n, s in plan.sites.items()))


_state = Table()


def launch_for(site: Site, rows: int, device: torch.device, family: str | None) -> Launch:
    """The launcher of a call. Only a site's first call on a device may wait."""
    if rows > MAX_SIZE:
        raise UnsupportedError(f"{rows} rows are more than {MAX_SIZE}: split the call")
    if inside_autograd():
        _state.by_itself = False
    _switch_by_itself()
    bucket, model = bucket_of(rows), model_of(device)
    record = _state.records.get(name_of(site, _target_for(model)))
    menu = record.menus.get((device, family)) if record else None
    if record is None or menu is None:
        with _lock:
            (record,) = _state.records_for([(site, rows)], model)
            menu = _menu(record, device, family)
    _report_if_missed(record, rows)
    return menu.launch(bucket)


def winner_for(site: Site, rows: int, device: torch.device) -> Candidate | None:
    """For a user's kernel, which has no menu. A winner serves only the bucket it was checked on."""
    if inside_autograd():
        _state.by_itself = False
    with _lock:
        _switch_by_itself()
        (record,) = _state.records_for([(site, rows)], model_of(device))
    _report_if_missed(record, rows)
    return record.winners.get(bucket_of(rows))


def blocked_for(site: Site, rows: int, device: torch.device) -> frozenset[Candidate]:
    """The configs of a user's kernel that must not run on this call's problem."""
    with _lock:
        (record,) = _state.records_for([(site, rows)], model_of(device))
    return blocked_at(bucket_of(rows), record.blocked)


def meter_for(site: Site, rows: int, device: torch.device) -> Meter | None:
    """What counts the calls of a problem that has a launcher, if anybody wants to know."""
    record = _state.records.get(name_of(site, _target_for(model_of(device))))
    if record is None or not reporting.is_wanted():
        _state.unmetered = True
        return None
    meter = Meter(site, record.target, rows)
    if (known := record.meters.setdefault(bucket_of(rows), meter)) is meter:
        _state.reporter.watch(meter)
    return known


def sample(meter: Meter, a: Tensor, b: Tensor, offs: Tensor | None) -> None:
    sample_rows(meter, rows_of(meter.site, a, b), offs, a.is_cuda)


def sample_rows(meter: Meter, rows: int, offs: Tensor | None, on_gpu: bool) -> None:
    """The occasional work of the call path, after a launch."""
    state = _state
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return
    if inside_autograd():
        state.by_itself = False
    try:
        state.reporter.sample(meter, rows, offs)
    except RuntimeError as error:  # pinned memory may have run out
        meter.due = MAX_SIZE << 32
        state.client.warn_once(
            "sample", f"cannot sample offsets ({first_line(error)}); tuning will lack these loads"
        )
    if state.switch.pending and _lock.acquire(blocking=False):
        try:
            _switch_by_itself()
        finally:
            _lock.release()


def rows_of(site: Site, a: Tensor, b: Tensor) -> int:
    axis = site.row_axis
    return b.shape[-1] if axis == "n" else a.shape[-2 if axis == "m" else -1] * (site.top_k or 1)


def announce(sites: Sequence[tuple[Site, int | None, str | None]], model: Device) -> None:
    """Look up a graph's sites in one request, and start to compile their kernels.

    Each comes with its row count, unless that depends on the data, and its forced family.
    """
    with _lock:
        records = _state.records_for([(site, rows) for site, rows, _ in sites], model)
    for record, (site, rows, family) in zip(records, sites, strict=True):
        if rows is not None:
            _report_if_missed(record, rows)
        for candidate in candidates_for(site, model, family, record.winners, record.blocked):
            ahead.prepare(site, candidate, model)
            ahead.import_loader(candidate.family)


def expect(site: Site, solved: Solved, model: Device) -> None:
    """Tell the daemon of an announced site's constraints, and the size that they give."""
    record = _state.records.get(name_of(site, _target_for(model)))
    if record and bucket_of(solved.rows) not in record.winners:
        _state.reporter.expect(record.target, site, solved)


def choice_for(
    site: Site, rows: int, device: Device | torch.device, family: str | None = None
) -> tuple[Candidate, bool]:
    """What a call would run, and whether that is a winner, of its own bucket or of a near one."""
    model = device if isinstance(device, Device) else model_of(device)
    with _lock:
        return _state.choice_for(site, rows, model, family)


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
        Whether what any rank of the group runs has changed. If so, capture CUDA graphs again.

    Raises:
        InputError: If `group` is neither a process group nor a device mesh.

    Example:
        >>> for batch in batches:
        ...     train_step(batch)
        ...     gemmtune.refresh()
    """
    members = ranks.ranks_in(group)
    if members is not None and ranks.rank() not in members:
        return False
    with _lock:
        _state.by_itself = False
        if _state.unmetered and reporting.is_wanted():  # a daemon has been named since
            _state.unmetered = False
            _drop_plans(True)
        _state.reporter.start()
        return _drop_plans(_state.switch.refresh(members, wait))


def records() -> list[Record]:
    """The sites that this process has met."""
    return list(_state.records.values())


def stamp() -> int | None:
    """The moment as of which this process's lookups are answered."""
    return _state.client.stamp


def clear() -> None:
    """Forget every site, and any failure to look one up."""
    global plans, _state
    with _lock:
        _state.reporter.close()
        plans, _state = {}, Table()


def _switch_by_itself() -> None:
    if _state.switch.pending and _state.refreshes_by_itself():
        with _lock:
            _drop_plans(_state.switch.advance())


def _drop_plans(switched: bool) -> bool:
    global plans
    if switched:
        plans = {}
    return switched


def _menu(record: Record, device: torch.device, family: str | None) -> Menu:
    if (device, family) not in record.menus:
        warn = _state.client.warn
        menu = load_menu(record.site, device, family, record.winners, warn, None, record.blocked)
        record.menus[device, family] = menu
    return record.menus[device, family]


def _report_if_missed(record: Record, rows: int) -> None:
    bucket = bucket_of(rows)
    if bucket not in record.reported and bucket not in record.winners:
        record.reported.add(bucket)
        _state.reporter.miss(record.target, Query(record.site, rows))


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that no longer exists may hold the old one
    _state.client.forget_threads()
    _state.switch.discard()
    _state.reporter.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _state.reporter.finish())
