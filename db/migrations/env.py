"""Alembic's entry point. `schema.migrate` lends it a connection that holds the write lock."""

from alembic import context

from gemmtune.db.models import metadata
from gemmtune.db.schema import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
