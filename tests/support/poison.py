"""New memory that holds NaN, so that a test sees every element that no kernel wrote."""

import contextlib
from unittest import mock

import torch

from gemmtune.runtime import launch


def _allocate_spoilt(*arguments, **options):
    """All bits set is NaN in every floating-point dtype."""
    tensor = torch.empty_strided(*arguments, **options)
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)
    return tensor


@contextlib.contextmanager
def poisoned_memory():
    """Covers the outputs and workspaces of every GEMM, and on a CPU all that torch allocates."""
    earlier = torch.are_deterministic_algorithms_enabled()
    # This mode fills `torch.empty` with NaN. On a GPU it would also change what Inductor does.
    torch.use_deterministic_algorithms(earlier or not torch.cuda.is_available())
    try:
        with mock.patch.object(launch, "_allocate", _allocate_spoilt):
            yield
    finally:
        torch.use_deterministic_algorithms(earlier)
