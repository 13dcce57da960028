"""Epilogues: recording a Python function as a graph, and evaluating the graph in torch."""
