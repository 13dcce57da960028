"""Upgrades, rechecks, pruning, migrating and copying."""

import dataclasses
from collections import Counter
from importlib import resources

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, select

from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Load
from gemmtune.core.results import Trial
from gemmtune.core.target import CPU, H100, Target
from gemmtune.core.wire import Sample
from gemmtune.db import (
    copying,
    jobs,
    marks,
    models,
    pruning,
    schema,
    snapshots,
    stale_winners,
    validations,
)
from gemmtune.db.database import Database
from gemmtune.db.queue import NewJob, Queue
from gemmtune.db.rows import choice_of
from gemmtune.db.store import Store
from support.stored import (
    EVEN,
    FAMILIES,
    FAST,
    FASTER,
    GPU,
    LIBRARY,
    SKEWED,
    UPGRADED,
    report,
    served,
    stamp_of,
    task,
    winner,
)


def trial(candidate=FAST, phase="final", time_us=10.0, sizes=EVEN, n=64):
    head = task(n).problem, Load(64, sizes), GPU, candidate
    return Trial(*head, "ok", phase, samples_us=(time_us,))


def tune(store, time_us=10.0, sizes=EVEN, n=64):
    """A task whose final test leaves the winner standing."""
    tasks, it = Queue(store.database), dataclasses.replace(task(n, "up"), loads=(Load(64, sizes),))
    job = tasks.submit(NewJob("job", "request", GPU, (it,), 1.0))
    claim = tasks.claim("worker", H100, reserved=False)
    store.add_trial(trial(time_us=time_us, sizes=sizes, n=n))
    if not store.winner(it.problem, GPU):
        store.promote(winner(n=n))
    tasks.finish(claim, winner(n=n), None)
    return job


def age(sql, seconds):
    for table, column in (
        ("trials", "created_at"),
        ("tasks", "finished_at"),
        ("winners", "promoted_at"),
        ("traffic", "seen_at"),
    ):
        sql(f"UPDATE {table} SET {column} = {column} - {seconds}")


def everything(database):
    with database.read() as connection:
        return {
            table.name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in models.metadata.sorted_tables
        }


def test_an_upgrade_finds_the_winners_that_it_voided(store):
    store.promote(winner(LIBRARY, n=8))
    store.promote(winner(LIBRARY, n=16))
    store.promote(winner(FAST, n=16))  # the library's still holds, but is no longer the best
    store.promote(winner(FAST, n=24))
    store.promote(winner(FAST, n=32, target=Target(CPU, FAMILIES)))

    def stale(target):
        return [problem.site.n for problem in stale_winners.stale(store.database, target, 10)]

    assert (stale(GPU), stale(UPGRADED)) == ([], [24, 16])
    store.promote(winner(FAST, n=24, target=UPGRADED))
    Queue(store.database).submit(NewJob("upgrade", "upgrade", UPGRADED, (task(16),), 1.0))
    assert (stale(GPU), stale(UPGRADED), stale_winners.count_stale(store.database, UPGRADED)) == (
        [],
        [],
        1,
    )


def test_a_winner_is_due_a_recheck_when_nothing_has_tested_it_lately(store, sql):
    for n in (8, 16):
        tune(store, n=n)
    assert stale_winners.unchecked(store.database, GPU, 1000, 10) == []
    age(sql, 2000)
    tune(store, n=8)
    assert stale_winners.unchecked(store.database, GPU, 1000, 10) == [task(16).problem]
    assert stale_winners.unchecked(store.database, UPGRADED, 1000, 10) == []


def test_a_regression_is_a_slower_time_on_the_same_loads(store):
    found = []
    for time_us, sizes in (
        (10.0, EVEN),
        (30.0, SKEWED),
        (32.0, SKEWED),
        (34.0, SKEWED),
        (30.0, SKEWED),
    ):
        tune(store, time_us, sizes)
        found.append(
            [(it.first_us, it.latest_us) for it in stale_winners.regressions(store.database)]
        )
    assert found == [[], [], [], [(30.0, 34.0)], []]


def test_pruning_keeps_winners_failures_and_the_last_final_test(store, sql, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    tune(store, 11.0, SKEWED)
    for time_us in range(1, 6):
        store.add_trial(trial(FASTER, "search", time_us))
    store.add_trial(dataclasses.replace(trial(FASTER, "search"), outcome="hang", samples_us=()))
    store.observe(report(Sample(64, EVEN)))
    age(sql, 5000)
    kept = tune(store, 12.0)
    age(sql, 5000)
    store.add_trial(trial(LIBRARY, "search", 13.0))
    deleted = Counter()
    for table, count in pruning.prune(store.database, 1000):
        deleted[table] += count
    assert deleted == {"trials": 6, "tasks": 1, "jobs": 1, "traffic": 1, "loads": 1}
    assert [it.time_us for it in store.trials(task().problem, GPU)] == [None, 12.0, 13.0]
    assert (served(store), jobs.job_detail(store.database, kept).state) == (FAST, "done")
    assert list(pruning.prune(store.database, 1000)) == []


def test_the_migrations_build_the_models(store):
    with store.database.read() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, models.metadata) == []


def test_a_database_of_the_first_schema_opens_whole(url):
    with Store("sqlite://") as model:
        done = tune(model)
        Queue(model.database).submit(NewJob("waiting", "request", GPU, (task(8),), 1.0))
        rows, detail = everything(model.database), jobs.job_detail(model.database, done)
    first = Database(url)
    with first.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option(
            "script_location", str(resources.files("gemmtune.db") / "migrations")
        )
        command.upgrade(config, schema.REVISIONS[0])
        (old := MetaData()).reflect(connection)
        tables = [table for table in old.sorted_tables if table.name != schema.VERSION_TABLE]
        for table in tables:
            values = [{c.name: row._asdict()[c.name] for c in table.c} for row in rows[table.name]]
            connection.execute(table.insert(), values)
    first.close()
    with pytest.raises(StoreError, match="older schema"):
        Store.open_existing(url)
    with Store(url) as store:
        assert len(tables) == 9
        assert jobs.job_detail(store.database, done) == detail
        assert (served(store), store.trials(task().problem, GPU)) == (FAST, [trial()])
        assert Queue(store.database).claim("worker", H100, reserved=False).task == task(8)
        before = stamp_of(store)
        store.promote(winner(FASTER))
        assert (served(store), served(store, stamp=before)) == (FASTER, FAST)


def test_a_newer_schema_is_refused_untouched(store, url, sql):
    tune(store)
    sql("UPDATE gemmtune_version SET version_num = '9999'")
    before = everything(store.database)
    with pytest.raises(StoreError, match="newer than this gemmtune's"):
        Store(url)
    assert (everything(store.database), sql("SELECT * FROM gemmtune_version")) == (
        before,
        [("9999",)],
    )


def test_a_copy_has_every_row_and_goes_on_from_there(store):
    with Store("sqlite://") as source:
        tune(source)
        source.observe(report(Sample(64, EVEN)))
        source.block(winner(FASTER), "wrong")
        with source.database.write() as connection:
            marks.add(connection, [choice_of(winner())])
        snapshots.add(source.database, snapshots.capture(source.database, "v1"))
        validations.submit(source.database, H100, "request", ({"workload": "cp"},), "v1")
        assert all(copying.copy(source.database, store.database).values())
        assert everything(store.database) == everything(source.database)
        assert (tune(store, n=8), served(store, stamp=stamp_of(source))) == (2, FAST)
        with pytest.raises(InputError, match="in use"):
            copying.copy(source.database, store.database)
    assert served(store, 8) == FAST


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_store_outlives_a_crash_of_its_server(store, postgres):
    store.promote(winner())
    postgres.crash()
    try:
        with pytest.raises(StoreError, match="cannot write"):
            store.promote(winner(FASTER))
    finally:
        postgres.start()
    assert served(store) == FAST
