"""Checking a candidate's results against the reference."""
