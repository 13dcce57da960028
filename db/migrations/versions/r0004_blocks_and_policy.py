"""Blocks and validation marks as tables, the serving policy, and snapshots that name a tick."""

import json
import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Key = sa.String(24)


def _required(name: str, kind: Any, references: str | None = None) -> sa.Column[Any]:
    keys = [sa.ForeignKey(references)] if references else []
    return sa.Column(name, kind, *keys, nullable=False)


def _false(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.add_column("clock", sa.Column("identity", sa.String(32), nullable=False, server_default=""))
    op.add_column("clock", _false("validated_only"))
    op.add_column("winners", sa.Column("blocked", sa.BigInteger))
    op.add_column("snapshots", sa.Column("tick", sa.BigInteger))
    op.add_column("snapshots", _false("validated_only"))
    op.add_column("snapshots", sa.Column("restored", sa.BigInteger))
    op.add_column("validations", _false("complete"))
    op.create_table(
        "marks",
        sa.Column("site_key", Key, primary_key=True),
        sa.Column("bucket", sa.Integer, primary_key=True),
        sa.Column("family_key", Key, primary_key=True),
        sa.Column("candidate_key", Key, primary_key=True),
    )
    blocks = op.create_table(
        "blocks",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        _required("site_key", Key, "sites.key"),
        _required("bucket", sa.Integer),
        _required("target_key", Key, "targets.key"),
        _required("family_key", Key),
        _required("kernel", sa.Text),
        _required("config", sa.JSON),
        _required("reason", sa.Text),
        sa.Index("ix_blocks_site", "site_key"),
    )
    _run("UPDATE clock SET identity = :identity", identity=secrets.token_hex(16))
    _void_marks()
    _block_failures(blocks)
    for name in ("retracted", "validated"):
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(
            f"ix_winners_{name}", "winners", [name], sqlite_where=is_set, postgresql_where=is_set
        )


def _run(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _advance() -> int:
    return int(_run("UPDATE clock SET tick = tick + 1 RETURNING tick").scalar_one())


def _void_marks() -> None:
    """Until now a pass marked winners that it never launched, so all must be validated again."""
    if _run("UPDATE winners SET validated = NULL WHERE validated IS NOT NULL").rowcount:
        _advance()
    _run("UPDATE validations SET tick = NULL")


def _block_failures(blocks: sa.Table) -> None:
    """Until now a block was only a trial that went wrong."""
    failures = _run(
        "SELECT site_key, bucket, target_key, family_key, kernel, problem_key, "
        "CAST(config AS TEXT) AS config, coalesce(error, outcome) AS reason "
        "FROM trials JOIN problems ON problems.key = problem_key "
        "WHERE outcome IN ('wrong', 'crash', 'hang') ORDER BY id"
    )
    seen = set()
    for row in failures.mappings().all():
        place = {name: row[name] for name in ("problem_key", "family_key", "kernel")}
        config = _canonical(row["config"])
        if config is None or (*place.values(), config) in seen:
            continue
        seen.add((*place.values(), config))
        tick = _advance()
        values = {name: row[name] for name in blocks.c.keys() if name != "id"}  # noqa: SIM118
        op.bulk_insert(blocks, [values | {"id": tick, "config": json.loads(row["config"])}])
        promotions = _run(
            "SELECT id, CAST(config AS TEXT) FROM winners WHERE problem_key = :problem_key "
            "AND family_key = :family_key AND kernel = :kernel",
            **place,
        )
        for winner, text in promotions.all():
            if _canonical(text) == config:
                _run("UPDATE winners SET blocked = :tick WHERE id = :id", tick=tick, id=winner)


def _canonical(text: str) -> str | None:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return None
