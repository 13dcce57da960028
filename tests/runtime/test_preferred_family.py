"""`GEMMTUNE_KERNEL` prefers one family everywhere."""

import pytest
import torch

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.runtime import winners
from support.products import DEVICE, assert_near, randn


def families():
    device = torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device(DEVICE)
    return {winners.choice_for(r.site, r.rows, device)[0].family for r in winners.site_states()}


@pytest.mark.parametrize("family", ["triton", "library"])
def test_the_ops_and_the_layer_run_the_family(family, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", family)
    x, w, ids = randn(8, 16), randn(2, 16, 16), torch.zeros(8, 1, dtype=torch.int64, device=DEVICE)
    assert_near(gemmtune.mm(x, w[0]), x @ w[0])
    got = gemmtune.moe(x, w, w, ids, torch.ones_like(x[:, :1]), activation="relu2")
    assert_near(got, (x @ w[0].T).relu().square() @ w[0].T)
    assert families() == {family}


def test_a_call_that_the_family_cannot_take_runs_another(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "cute")
    x = randn(8, 8, dtype=torch.float32)
    assert_near(gemmtune.mm(x, x), x @ x)
    assert families() == {"library"}


def test_an_unknown_family_is_named(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "tritno")
    with pytest.raises(InputError, match="GEMMTUNE_KERNEL is 'tritno': set it to one of triton"):
        gemmtune.mm(randn(8, 8), randn(8, 8))
