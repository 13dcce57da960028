"""Gathering the records of a job's ranks."""

import json

import pytest

from gemmtune.cli import job_record
from gemmtune.core.problem import Site
from gemmtune.core.wire import Observation, Sample
from gemmtune.runtime.recording import sites_document
from gemmtune.workloads.sources import plan

SITE = Site("ragged_m", "bfloat16", None, 16, 16, 2)


def test_the_record_does_not_grow_with_the_ranks_and_keeps_their_weight(tmp_path):
    for rank in range(64):
        sizes = (30, 2) if rank < 16 else (16, 16)
        seen = [
            Observation(SITE, (Sample(32, sizes, 30 if rank < 16 else 10),) * 4, names=("mlp",)),
            Observation(SITE, (Sample(64, (1, 63) if rank == 9 else (), 1),)),
        ]
        name = f"sites-rank{rank}.json" if rank else "sites.json"
        (tmp_path / name).write_text(json.dumps(sites_document(seen)))
    record = job_record.gathered(tmp_path)
    counts = [[sample["calls"] for sample in seen["samples"]] for seen in record["sites"]]
    assert [(len(calls), sum(calls)) for calls in counts] == [(8, 3840), (8, 64)]
    few, many = plan(record)
    weights = {load.sizes: load.weight for load in few.loads}
    assert weights == pytest.approx({(16, 16): 0.5, (30, 2): 0.5}, abs=1 / 8)
    assert (few.label, many.loads[0].sizes) == ("mlp", (1, 63))
