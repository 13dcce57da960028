"""The winners that this process runs.

A site's winners are read when it is first seen. After that they change only in `refresh`, because
kernels differ in their last bits, and a recomputed activation must equal the first. Only a lone
process that has never trained refreshes by itself.
"""

import atexit
import functools
import os
import threading
from collections.abc import Hashable, Sequence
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
from gemmtune.runtime.menu import Menu, candidates_for, choose, load_menu, valid_winners
from gemmtune.runtime.sampling import Meter
from gemmtune.runtime.switching import Record, Switch, is_fixed, name_of
from gemmtune.torch_compat import inside_autograd

# A launch, its quicker forms by the shape of `a`, the GPU that must be current, and the meter.
Plan = tuple[Launch, dict[torch.Size, Launch], int | None, Meter | None]

# The call path's cache. It is derived from the records, so it is replaced whenever they change.
plans: dict[Hashable, Plan] = {}

_lock = threading.RLock()
_target_for = functools.cache(registry.target_for)


class _State:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.client = Client()
        self.switch = Switch(self.records, self.client)
        self.reporter = reporting.Reporter(self.client.warn, self._heard)
        self.by_itself = True  # until the job trains, or calls `refresh`
        self.unmetered = False  # a call was planned while nobody wanted to know

    def refreshes_by_itself(self) -> bool:
        return self.by_itself and ranks.is_alone() and not is_fixed()

    def _heard(self, stamp: int) -> None:
        if stamp != self.client.stamp and not self.switch.pending and self.refreshes_by_itself():
            plan = self.switch.propose()
            with _lock:
                if plan.fresh and self.by_itself:
                    self.switch.pending = plan


_state = _State()


def launch_for(site: Site, rows: int, device: torch.device, family: str | None) -> Launch:
    """The launcher of a call. Only a site's first call on a device may wait."""
    if rows > MAX_SIZE:
        raise UnsupportedError(f"{rows} rows are more than {MAX_SIZE}: split the call")
    if inside_autograd():
        _state.by_itself = False
    bucket, model = bucket_of(rows), model_of(device)
    record = _state.records.get(name_of(site, _target_for(model)))
    menu = record.menus.get((device, family)) if record else None
    if record is None or menu is None:
        with _lock:
            (record,) = _records([(site, rows)], model)
            menu = _menu(record, device, family)
    _report_if_missed(record, rows)
    return menu.launch(bucket)


def winner_for(site: Site, rows: int, device: torch.device) -> Candidate | None:
    """For a user's kernel, which has no menu. A winner serves only the bucket it was checked on."""
    if inside_autograd():
        _state.by_itself = False
    with _lock:
        (record,) = _records([(site, rows)], model_of(device))
    _report_if_missed(record, rows)
    return record.winners.get(bucket_of(rows))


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
        state.reporter.sampler.sample(meter, rows, offs)
    except RuntimeError as error:  # pinned memory may have run out
        meter.due = MAX_SIZE << 32
        state.client.warn(f"cannot sample offsets ({first_line(error)})")
    if state.switch.pending and state.refreshes_by_itself() and _lock.acquire(blocking=False):
        try:
            _drop_plans(state.switch.advance())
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
        records = _records([(site, rows) for site, rows, _ in sites], model)
    for record, (site, rows, family) in zip(records, sites, strict=True):
        if rows is not None:
            _report_if_missed(record, rows)
        for candidate in candidates_for(site, model, family, record.winners):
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
    bucket = bucket_of(rows)
    with _lock:
        (record,) = _records([(site, rows)], model)
        for (_, loaded_family), menu in record.menus.items():
            if loaded_family == family and bucket in menu.choices:
                return menu.choices[bucket]
        return choose(site, bucket, model, family, record.winners)


def refresh(group: Any = None, *, wait: bool = False) -> bool:
    """Switch to the latest winners, and say whether any changed. Call it between steps.

    Under `torch.distributed` it is a collective over `group`, by default the world: all ranks
    switch together, or none does. New kernels compile in the background, and a later call switches
    to them. With `wait`, this one does.
    """
    with _lock:
        _state.by_itself = False
        if _state.unmetered and reporting.is_wanted():  # a daemon has been named since
            _state.unmetered = False
            _drop_plans(True)
        _state.reporter.start()
        return _drop_plans(_state.switch.refresh(group, wait))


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
        plans, _state = {}, _State()


def _drop_plans(switched: bool) -> bool:
    global plans
    if switched:
        plans = {}
    return switched


def _records(sites: Sequence[tuple[Site, int | None]], model: Device) -> list[Record]:
    """Those that are new take one request. It queues their misses, if all row counts are known."""
    target, records, client = _target_for(model), _state.records, _state.client
    new = {name: s for s in sites if (name := name_of(s[0], target)) not in records}
    asked = {name: s for name, s in new.items() if name not in _state.switch.agreed}
    queue = all(rows is not None for _, rows in asked.values())
    queries = [Query(site, rows or 1) for site, rows in asked.values()]
    answers = client.lookup(target, queries, queue=queue) if queries else None
    answered = dict(zip(asked, answers or (), strict=False))
    for name, (site, rows) in new.items():
        record = Record(site, target, _state.switch.agreed.get(name, {}), rows or 1)
        if name in answered:
            record.winners = valid_winners(site, model, answered[name].winners, client.warn)
            if queue and not client.is_pinned:
                record.reported.add(bucket_of(record.rows))
        records[name] = record
    return [records[name_of(site, target)] for site, _ in sites]


def _menu(record: Record, device: torch.device, family: str | None) -> Menu:
    if (device, family) not in record.menus:
        menu = load_menu(record.site, device, family, record.winners, _state.client.warn)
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
    _state.reporter.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _state.reporter.finish())
