"""Refreshing a layer's inputs in L2 before a trial, which only a GPU's tuner does."""

import dataclasses

import torch

from gemmtune.core.problem import Load
from gemmtune.search.measure import neighbours
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.sites import contiguous_site


def test_the_tokens_the_offsets_and_the_routings_tables_are_read(monkeypatch):
    site = dataclasses.replace(contiguous_site("ragged_m", "bfloat16", 8, 16, 16, 2), top_k=2)
    operands, read = make_operands(site, Load(8, (5, 3)), torch.device("cpu")), []
    monkeypatch.setattr(neighbours, "as_bytes", lambda tensor: read.append(tensor) or tensor)
    with neighbours.with_fresh_inputs(operands):
        expected = operands.a, operands.offs, operands.routing.sources, operands.routing.places
        assert list(map(id, read)) == list(map(id, expected))
