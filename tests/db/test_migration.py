"""Opening a database of schema 0003. `schema_0003.json` has every row of one that release wrote.

Its history: LIBRARY and FAST won n=64, and FAST won n=8. The snapshot `monday` and the winners
passed validations that launched nothing. FASTER won n=8 at tick 6, was rolled back, and was then
blocked twice. FASTER hung in a search of n=64. A worker died with the task of n=16.
"""

import base64
import json
from importlib import resources
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, func, select

from gemmtune.core.errors import InputError
from gemmtune.core.snapshot import Block
from gemmtune.core.target import H100
from gemmtune.core.wire import Blocked, LookupRequest
from gemmtune.db import models, queue, snapshots, validations
from gemmtune.db.database import Database
from gemmtune.db.rollback import roll_back
from gemmtune.db.store import Store
from support.stored import FAST, FASTER, GPU, UPGRADED, answer, served, stamp_of, task, winner

ROWS = json.loads(Path(__file__).with_name("schema_0003.json").read_text())
for row in ROWS["snapshots"]:
    row["content"] = base64.b64decode(row["content"])
FIRST_STAMP = ROWS["clock"][0]["origin"] << 33


@pytest.fixture
def store(url):
    old = Database(url)
    with old.write() as connection:
        config = Config(attributes={"connection": connection})
        scripts = resources.files("gemmtune.db") / "migrations"
        config.set_main_option("script_location", str(scripts))
        command.upgrade(config, "0003")
        (tables := MetaData()).reflect(connection)
        connection.execute(tables.tables["clock"].delete())
        for name, rows in ROWS.items():
            table = tables.tables[name]
            for row in rows:
                connection.execute(table.insert(), {k: v for k, v in row.items() if v is not None})
            if "id" in table.c and connection.dialect.name == "postgresql":
                sequence = func.pg_get_serial_sequence(name, "id")
                connection.execute(select(func.setval(sequence, func.max(table.c.id))))
    old.close()
    with Store(url) as opened:
        yield opened


def test_it_opens_whole_but_for_its_marks(store, monkeypatch):
    voided = {"winners": "validated", "validations": "tick", "clock": "tick"}
    with store.database.read() as connection:
        for name, before in ROWS.items():
            kept = [column for column in (before or [{}])[0] if column != voided.get(name)]
            after = connection.execute(select(models.metadata.tables[name])).mappings().all()
            assert len(after) == len(before)
            for row in before:
                assert any(all(it[column] == row[column] for column in kept) for it in after), name
    assert (served(store), served(store, 8)) == (FAST, FAST)
    assert served(store, 8, stamp=FIRST_STAMP + 2) is None
    assert len(store.lookup(LookupRequest(GPU, ())).database) == 32
    store.promote(winner(n=24))
    assert roll_back(store.database, "monday").withdrawn == 1
    monkeypatch.setattr(queue, "LEASE_S", 0.0)
    assert queue.Queue(store.database).claim("next", H100, reserved=False).task == task(16)


def test_its_blocks_hold_by_every_route(store):
    assert stamp_of(store) > FIRST_STAMP + ROWS["clock"][0]["tick"]
    assert answer(store).blocked == answer(store, 8).blocked == (Blocked(64, FASTER),)
    assert served(store, 8, stamp=FIRST_STAMP + 6) == FAST
    with pytest.raises(InputError, match="blocked here: NaN in step 3"):
        store.promote(winner(FASTER, n=8))
    (undo,) = snapshots.holding(store.database, Block(task(8).problem, GPU, FASTER))
    assert roll_back(store.database, undo).blocked == 1
    assert served(store, 8) is None


def test_only_an_operators_blocks_hold_for_new_versions(store):
    assert answer(store, 8, UPGRADED).blocked == (Blocked(64, FASTER),)
    assert answer(store, 64, UPGRADED).blocked == ()


def test_its_marks_are_checked_again(store):
    assert sum(row["validated"] is not None for row in ROWS["winners"]) == 3
    store.set_policy(validated_only=True)
    assert (served(store), served(store, 8)) == (None, None)
    assert not snapshots.listing(store.database, "monday").validated
    assert roll_back(store.database, "monday").held_back == 3
    assert validations.untried_since(store.database, GPU)
    validations.submit(store.database, H100, "winners", ({"workload": "moe"},))
    claimed = validations.claim(store.database, "worker", H100)
    assert len(validations.scope(store.database, claimed, GPU).due) == 3
