"""Running one candidate against the reference, on the GPU if there is one."""

import random

import torch

from gemmtune.core.problem import Load, Site, row_axis
from gemmtune.kernels.registry import all_kernels, describe_device
from gemmtune.search.verify import Expected
from gemmtune.workloads.inputs import make_operands

ON_GPU = torch.cuda.is_available()
TORCH_DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
KERNELS = {kernel.name: kernel for kernel in all_kernels()}


def device():
    return describe_device(TORCH_DEVICE)


def site_of(form, majors="kk", *, m=72, n=136, k=200, groups=4, dtype="bfloat16", **options):
    sizes = {"m": m, "n": n, "k": k} | {row_axis(form, *majors): None}
    groups = 1 if form == "dense" else groups
    a_major, b_major = majors
    return Site(form, dtype, **sizes, groups=groups, a_major=a_major, b_major=b_major, **options)


def load_of(site, sizes, tail=0):
    return Load(sum(sizes) + tail, tuple(sizes) if site.ragged else ())


def covering(configs, most=None, seed=0):
    """Few configs that between them give every setting each of its values."""
    pool = random.Random(seed).sample(configs, len(configs))
    missing = {item for config in pool for item in config.items()}
    chosen = []
    while pool and (missing or not chosen) and len(chosen) != most:
        chosen.append(max(pool, key=lambda config: len(missing & set(config.items()))))
        missing -= set(chosen[-1].items())
    return chosen


def fault_of(kernel, site, config, load, operands=None):
    """What is wrong with the candidate's result, if anything is."""
    operands = operands or make_operands(site, load, TORCH_DEVICE)
    return Expected(site, operands, load).check(kernel.load(site, config, device()))
