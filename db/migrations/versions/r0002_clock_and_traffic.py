"""A clock for what is served, and observed traffic."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Key = sa.String(24)


def upgrade() -> None:
    clock = op.create_table(
        "clock",
        sa.Column("origin", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("tick", sa.BigInteger, nullable=False),
    )
    newest = op.get_bind().scalar(sa.text("SELECT max(id) FROM winners"))
    op.bulk_insert(clock, [{"origin": 1 + secrets.randbelow((1 << 20) - 1), "tick": newest or 0}])
    op.add_column("winners", sa.Column("validated", sa.BigInteger))
    op.add_column("winners", sa.Column("retracted", sa.BigInteger))
    op.add_column("winners", sa.Column("retraction", sa.Text))
    op.create_table(
        "traffic",
        sa.Column("problem_key", Key, sa.ForeignKey("problems.key"), primary_key=True),
        sa.Column("target_key", Key, sa.ForeignKey("targets.key"), primary_key=True),
        sa.Column("row_count", sa.Integer, nullable=False),
        sa.Column("recent_calls", sa.Double, nullable=False),
        sa.Column("total_calls", sa.Double, nullable=False),
        sa.Column("loads", sa.JSON, nullable=False),
        sa.Column("solved", sa.JSON(none_as_null=True)),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Index("ix_traffic_seen", "seen_at"),
    )
