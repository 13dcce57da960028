"""Frozen types and formats shared by every layer. Nothing here imports torch."""
