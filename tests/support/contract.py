"""What the files of the contract suite share: loads, and running a sample of a kernel's configs."""

import os

import pytest
import torch

from gemmtune.search.verify.guard_bands import GuardedAllocator
from gemmtune.workloads.inputs import make_operands
from support.kernels import ON_GPU, TORCH_DEVICE, covering, device, fault_of, load_of
from support.sampling import FULL

# Configs for each test. On a GPU, raise it to cover the space.
SAMPLE = int(os.environ.get("GEMMTUNE_TEST_CONFIGS", "3" if ON_GPU else "1"))
MOST_CONFIGS = 100 if ON_GPU or FULL else 1

LOADS = {
    "empty groups": ([8, 0, 8, 0], 0),
    "empty first and last": ([0, 70, 3, 0], 0),
    "no live rows": ([0, 0, 0, 0], 24),
    "one row": ([0, 0, 1, 0], 0),
    "unaligned groups": ([5, 7, 9, 11], 0),
    "NaN tail": ([8, 8, 0, 1], 47),
    "several tiles": ([300, 1, 65, 129], 3),
}


def configs_for(kernel, site, most=SAMPLE, seed=0):
    if reason := kernel.declines(site, device()):
        pytest.skip(f"{kernel.name} declines: {reason}")
    space = kernel.space(site, device())
    fitting = (
        config
        for config in covering(space, seed=seed)
        if kernel.compile(site, config, device()).shared_bytes <= device().shared_bytes
    )
    chosen = [config for _, config in zip(range(most), fitting, strict=False)]
    assert chosen
    return chosen


def assert_right(kernel, site, load, most=SAMPLE, seed=0, operands=None):
    for config in configs_for(kernel, site, most, seed):
        fault = fault_of(kernel, site, config, load, operands)
        assert fault is None, (fault, config)


def assert_in_bounds(kernel, site, offsets):
    """Run a site of three groups and 60 rows on offsets that make no sense."""
    if kernel.family == "library" and TORCH_DEVICE.type == "cuda":
        pytest.skip("ATen does not check its offsets")
    operands = make_operands(site, load_of(site, [20, 20, 20]), TORCH_DEVICE)
    operands = operands._replace(offs=torch.tensor(offsets, dtype=torch.int32, device=TORCH_DEVICE))
    for config in configs_for(kernel, site):
        allocator = GuardedAllocator()
        kernel.load(site, config, device())(operands, allocator)
        assert not any(allocator.breaches())


def assert_repeatable(kernel, site, configs):
    """On 40 groups of many tiles, each config is right, and gives the same bits six times."""
    load = load_of(site, [(group * 173) % 611 * (group % 5 > 0) for group in range(40)], 9)
    operands = make_operands(site, load, TORCH_DEVICE)
    live = slice(None) if site.form == "ragged_k" else slice(load.live_rows)
    for config in configs:
        assert fault_of(kernel, site, config, load, operands) is None, config
        launch = kernel.load(site, config, device())
        runs = (launch(operands, torch.empty_strided)[0][live] for _ in range(6))
        first, *others = (run.view(torch.uint8) for run in runs)
        assert all(torch.equal(first, other) for other in others), config
