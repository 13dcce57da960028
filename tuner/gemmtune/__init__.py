"""Autotuned GEMMs and grouped GEMMs for PyTorch."""
