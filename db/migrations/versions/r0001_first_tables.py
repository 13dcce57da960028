"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Key = sa.String(24)
Word = sa.String(16)
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, kind: Any, references: str | None = None) -> sa.Column[Any]:
    constraints = [sa.ForeignKey(references)] if references else []
    return sa.Column(name, kind, *constraints, nullable=False)


def upgrade() -> None:
    _create_content()
    _create_trials()
    _create_winners()
    _create_jobs()


def _create_content() -> None:
    op.create_table("sites", sa.Column("key", Key, primary_key=True), _required("site", sa.JSON))
    op.create_table(
        "problems",
        sa.Column("key", Key, primary_key=True),
        _required("site_key", Key, "sites.key"),
        _required("bucket", sa.Integer),
        sa.Index("ix_problems_site", "site_key"),
    )
    op.create_table(
        "loads",
        sa.Column("key", Key, primary_key=True),
        _required("row_count", sa.Integer),
        _required("sizes", sa.JSON),
    )
    op.create_table(
        "targets",
        sa.Column("key", Key, primary_key=True),
        _required("device_key", Key),
        _required("target", sa.JSON),
    )


def _create_trials() -> None:
    op.create_table(
        "trials",
        sa.Column("id", Id, primary_key=True),
        _required("problem_key", Key, "problems.key"),
        _required("load_key", Key, "loads.key"),
        _required("load_origin", Word),
        _required("load_weight", sa.Double),
        _required("target_key", Key, "targets.key"),
        _required("family_key", Key),
        _required("kernel", sa.Text),
        _required("config", sa.JSON),
        _required("phase", Word),
        _required("outcome", Word),
        sa.Column("error", sa.Text),
        sa.Column("time_us", sa.Double),
        _required("samples_us", sa.JSON),
        _required("conditions", sa.JSON),
        _required("compile_s", sa.Double),
        _required("created_at", sa.Double),
        sa.Index("ix_trials_problem", "problem_key", "family_key"),
    )


def _create_winners() -> None:
    op.create_table(
        "winners",
        sa.Column("id", Id, primary_key=True),
        _required("site_key", Key, "sites.key"),
        _required("problem_key", Key, "problems.key"),
        _required("bucket", sa.Integer),
        _required("target_key", Key, "targets.key"),
        _required("family_key", Key),
        _required("kernel", sa.Text),
        _required("config", sa.JSON),
        _required("time_us", sa.Double),
        sa.Column("library_us", sa.Double),
        sa.Column("evidence", sa.JSON),
        _required("promoted_at", sa.Double),
        sa.Index("ix_winners_site", "site_key", "bucket", "family_key"),
        sa.Index("ix_winners_problem", "problem_key", "target_key"),
        sqlite_autoincrement=True,
    )


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", Id, primary_key=True),
        _required("name", sa.Text),
        _required("origin", Word),
        _required("target_key", Key, "targets.key"),
        _required("budget_s", sa.Double),
        _required("shrunk", sa.Boolean),
        _required("created_at", sa.Double),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tasks",
        sa.Column("id", Id, primary_key=True),
        _required("job_id", Id, "jobs.id"),
        _required("problem_key", Key, "problems.key"),
        _required("label", sa.Text),
        sa.Column("miss_key", Key, unique=True),
        _required("state", Word),
        sa.Column("worker", sa.String(64)),
        sa.Column("lease_until", sa.Double),
        _required("attempts", sa.Integer),
        _required("spent_s", sa.Double),
        _required("trial_count", sa.Integer),
        sa.Column("winner_id", Id, sa.ForeignKey("winners.id")),
        sa.Column("error", sa.Text),
        sa.Column("finished_at", sa.Double),
        sa.Index("ix_tasks_job", "job_id"),
        sa.Index("ix_tasks_problem", "problem_key"),
        sa.Index("ix_tasks_state", "state", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "task_loads",
        sa.Column("task_id", Id, sa.ForeignKey("tasks.id"), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        _required("load_key", Key, "loads.key"),
        _required("load_origin", Word),
        _required("load_weight", sa.Double),
    )
