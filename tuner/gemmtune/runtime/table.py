"""The winners that this process runs.

A site's winners are read when it is first seen. After that they change only in `refresh`, because
kernels differ in their last bits, and a recomputed activation must equal the first.
"""

import functools
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.core.wire import Query
from gemmtune.kernels import registry
from gemmtune.kernels.contract import Launch
from gemmtune.runtime.client import Client
from gemmtune.runtime.devices import model_of
from gemmtune.runtime.menu import Menu, Winners, choose, load_menu, valid_winners

Plan = tuple[Launch, int | None]  # and the index of the GPU that must be current


@dataclass
class _Record:
    """One site on one device model."""

    site: Site
    model: Device
    winners: Winners
    rows: int  # as first seen
    buckets: set[int]  # all that were seen
    menus: dict[tuple[torch.device, str | None], Menu] = field(default_factory=dict)


# The call path's cache. It is derived from the records, so it is replaced whenever they change.
plans: dict[Hashable, Plan] = {}

_records: dict[tuple[str, Device], _Record] = {}
_client = Client()
_lock = threading.RLock()
_target_for = functools.cache(registry.target_for)


def launch_for(site: Site, rows: int, device: torch.device, family: str | None) -> Launch:
    """The launcher of a call. Only a site's first call on a device may wait."""
    if rows > MAX_SIZE:
        raise UnsupportedError(f"{rows} rows are more than {MAX_SIZE}: split the call")
    bucket, model = bucket_of(rows), model_of(device)
    record = _records.get((site.key, model))
    menu = record.menus.get((device, family)) if record else None
    if record is None or menu is None:
        with _lock:
            record = _record(site, rows, model)
            if (menu := record.menus.get((device, family))) is None:
                menu = load_menu(site, device, family, record.winners, _client.warn)
                record.menus[device, family] = menu
    if bucket not in record.buckets:
        record.buckets.add(bucket)
        if bucket not in record.winners:
            _client.report(_target_for(model), Query(site, rows))
    return menu.launch(bucket)


def choice_for(
    site: Site, rows: int, device: Device | torch.device, family: str | None = None
) -> tuple[Candidate, bool]:
    """What a call would run, and whether that is a winner, of its own bucket or of a near one."""
    model = device if isinstance(device, Device) else model_of(device)
    bucket = bucket_of(rows)
    with _lock:
        record = _record(site, rows, model)
        for (_, loaded_family), menu in record.menus.items():
            if loaded_family == family and bucket in menu.choices:
                return menu.choices[bucket]
        return choose(site, bucket, model, family, record.winners)


def refresh(group: Any = None) -> None:
    """Switch to the latest winners of every site that this process has run. Call between steps.

    If they cannot be read, the kernels stay as they are. Each process of `group` reads for itself.
    """
    with _lock:
        _commit(_stage())


def clear() -> None:
    """Forget every site, and any failure to look one up."""
    global plans, _client
    with _lock:
        _records.clear()
        plans, _client = {}, Client()


def _record(site: Site, rows: int, model: Device) -> _Record:
    if (site.key, model) not in _records:
        answers = _client.lookup(_target_for(model), [Query(site, rows)])
        winners = valid_winners(site, model, answers[0].winners if answers else (), _client.warn)
        _records[site.key, model] = _Record(site, model, winners, rows, {bucket_of(rows)})
    return _records[site.key, model]


def _stage() -> list[_Record]:
    """The records whose winners have changed, loaded but not yet in use."""
    staged = []
    for model in {record.model for record in _records.values()}:
        records = [record for record in _records.values() if record.model == model]
        queries = [Query(record.site, record.rows) for record in records]
        answers = _client.lookup(_target_for(model), queries, retry=True)
        for old, answer in zip(records, answers or (), strict=False):
            site = old.site
            winners = valid_winners(site, model, answer.winners, _client.warn)
            if winners == old.winners or (answer.winners and not winners):
                continue
            menus = {
                (device, family): load_menu(site, device, family, winners, _client.warn, menu)
                for (device, family), menu in old.menus.items()
            }
            staged.append(_Record(site, model, winners, old.rows, old.buckets, menus))
    return staged


def _commit(staged: list[_Record]) -> None:
    global plans
    if staged:
        _records.update({(record.site.key, record.model): record for record in staged})
        plans = {}


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that no longer exists may hold the old one
    _client.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
