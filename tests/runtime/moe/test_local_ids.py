"""Mapping global expert ids to a rank's own."""

import pytest
import torch

from gemmtune.core.errors import InputError
from gemmtune.runtime.moe.local_ids import local_ids
from support.products import DEVICE

PLACES = [-1, -1, 1, -1, 0, -1]


@pytest.mark.parametrize("family", ["triton", "library"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 67])
def test_an_id_outside_the_map_is_no_experts(family, dtype, tokens, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", family)
    far = 2 + (1 << (8 * dtype.itemsize - 2))
    choices = [2, 4, 0, 5, -1, -4, 6, far, 4]
    ids = torch.tensor(choices * tokens, dtype=dtype, device=DEVICE).view(3, 3 * tokens).T
    found = local_ids(ids, torch.tensor(PLACES, dtype=torch.int32, device=DEVICE))
    assert found.tolist() == [[{2: 1, 4: 0}.get(id, -1) for id in row] for row in ids.tolist()]


@pytest.mark.parametrize("places", [[1.0], [[1]], torch.zeros(0, dtype=torch.int32)], ids=str)
def test_a_map_is_a_row_of_integers(places):
    with pytest.raises(InputError, match="map"):
        local_ids(torch.zeros(2, 2, dtype=torch.int32), torch.as_tensor(places))
