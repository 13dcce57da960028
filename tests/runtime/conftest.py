import pytest
import torch

from gemmtune.runtime import table


@pytest.fixture(autouse=True)
def fresh_table():
    torch.manual_seed(0)
    table.clear()
    yield
    table.clear()
