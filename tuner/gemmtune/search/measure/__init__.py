"""Timing candidates in a worker process, on a GPU that nothing else disturbs."""
