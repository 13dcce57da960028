"""A compiled workload for each single winner, made from its site."""
