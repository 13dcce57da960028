"""Validating single winners, each in a compiled workload that is made from its site."""
