"""Choosing which candidates to compile and time."""
