"""Snapshots, validations and rechecks, and the order of the queue."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

Key = sa.String(24)
Word = sa.String(16)
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _zero(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default="0")


def upgrade() -> None:
    op.add_column("jobs", _zero("priority", sa.Integer))
    op.add_column("jobs", sa.Column("order_key", Key))
    op.add_column("tasks", _zero("worth", sa.Double))
    op.add_column("traffic", _zero("reviewed_at", sa.Double))
    op.add_column("traffic", _zero("reviewed_calls", sa.Double))
    op.add_column("traffic", _zero("saved_us", sa.Double))
    op.add_column("traffic", sa.Column("planned", sa.JSON(none_as_null=True)))
    op.add_column("traffic", _zero("planned_at", sa.Double))
    op.create_index("ix_trials_load", "trials", ["load_key"])
    op.create_index("ix_task_loads_load", "task_loads", ["load_key"])
    op.create_table(
        "rechecks",
        sa.Column("winner_id", Id, sa.ForeignKey("winners.id"), primary_key=True),
        _required("mix_key", Key),
        _required("first_us", sa.Double),
        _required("latest_us", sa.Double),
        _required("checked_at", sa.Double),
    )
    op.create_table(
        "snapshots",
        sa.Column("name", sa.String(100), primary_key=True),
        _required("digest", Key),
        _required("winners", sa.Integer),
        _required("created_at", sa.Double),
        _required("content", sa.LargeBinary),
    )
    op.create_table(
        "validations",
        sa.Column("id", Id, primary_key=True),
        _required("origin", Word),
        _required("device_key", Key),
        sa.Column("snapshot", sa.String(100), sa.ForeignKey("snapshots.name")),
        _required("workloads", sa.JSON),
        _required("state", Word),
        sa.Column("worker", sa.String(64)),
        sa.Column("lease_until", sa.Double),
        _required("attempts", sa.Integer),
        sa.Column("tick", sa.BigInteger),
        sa.Column("verdict", sa.JSON(none_as_null=True)),
        _required("created_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Index("ix_validations_state", "state"),
        sqlite_autoincrement=True,
    )
