"""Thin adapters that bring the public ops to other frameworks."""
