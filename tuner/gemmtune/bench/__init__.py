"""Benchmarks: gemmtune, its peers and the floor, timed together."""
