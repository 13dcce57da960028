"""A mixture-of-experts layer under expert parallelism."""
