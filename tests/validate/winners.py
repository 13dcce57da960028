"""A database with winners for the first GEMM of a layer's experts."""

import torch

from gemmtune.core.buckets import bucket_of
from gemmtune.core.problem import Problem
from gemmtune.core.results import Winner
from gemmtune.db.store import Store
from gemmtune.kernels import registry
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.options import PlanOptions


def promote_winners(url, model, world, device="cpu"):
    """For the site that `gemmtune plan --ep` lists first, at every bucket. Returns that site."""
    site = next(iter(model_tasks(model, PlanOptions(ep=world)))).problem.site
    hardware = registry.describe_device(torch.device(device))
    candidate = registry.default_candidate(site, 64, hardware)
    with Store(url) as store:
        for bucket in {bucket_of(rows) for rows in range(1, 513)}:
            problem = Problem(site, bucket)
            store.promote(Winner(problem, registry.target_for(hardware), candidate, 1.0))
    return site
