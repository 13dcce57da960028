"""Alembic's script folder. It is a package so that it ships in the wheel."""
