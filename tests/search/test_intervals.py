"""The check of epilogues that are not plain passes right results, and fails wrong ones."""

import pytest
import torch

from gemmtune.core.dtypes import FP4
from gemmtune.kernels.epilogue.evaluate import Offsets, evaluate
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.layout import DTYPES, layout_of
from gemmtune.kernels.reference import product
from gemmtune.search.verify import intervals
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands
from support.epilogues import EPILOGUES, with_epilogue
from support.kernels import TORCH_DEVICE, load_of, site_of


def case(name, form="ragged_m"):
    site = with_epilogue(site_of(form, n=512, k=64, groups=3), EPILOGUES[name])
    load = load_of(site, [70, 0, 61], 9)
    return site, load, make_operands(site, load, TORCH_DEVICE)


def launch_of(site, load, change=lambda acc: acc, spoil=lambda outs: None):
    def launch(operands, allocate):
        acc = change(product(site, operands.a, operands.b, load.offsets))
        offsets = Offsets.of(site.form, operands.offs)
        values = evaluate(site.graph, acc, operands.captures, operands.scalars, offsets)
        outs = []
        for output, value in zip(site.graph.outputs, values, strict=True):
            layout = layout_of(site.graph, output, site.form, site.groups, *acc.shape[-2:])
            outs.append(allocate(*layout, dtype=DTYPES[output.dtype], device=acc.device))
            as_bytes(outs[-1]).copy_(as_bytes(value))
        spoil(outs)
        return outs

    return launch


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_rounded_product_passes_and_each_output_can_fail(name, monkeypatch):
    monkeypatch.setattr(intervals, "CHUNK_ELEMENTS", 512 * 50)
    site, load, operands = case(name)
    expected = Expected(site, operands, load)
    assert expected.check(launch_of(site, load, lambda acc: acc.bfloat16().float())) is None
    assert expected.check(launch_of(site, load, lambda acc: acc * 1.15)) is not None
    for number in range(len(site.graph.outputs)):
        zeroed = launch_of(site, load, spoil=lambda outs, i=number: as_bytes(outs[i]).zero_())
        assert f"output {number}" in expected.check(zeroed)


@pytest.mark.parametrize("name", ["row statistics", "column statistics", "swiglu gradient"])
def test_a_wide_sum_that_misses_a_strip_fails(name):
    site, load, operands = case(name, "dense")

    def damage(acc):
        acc[:64, :64] = 0
        return acc

    right = launch_of(site, load)(operands, torch.empty_strided)
    number = next(i for i, output in enumerate(site.graph.outputs) if output.grain != (1, 1))

    def only_the_sum(outs):
        for i, out in enumerate(outs):
            out.copy_(out if i == number else right[i])

    fault = Expected(site, operands, load).check(launch_of(site, load, damage, only_the_sum))
    assert f"output {number}" in fault


def test_blocked_scales_must_be_padded_with_zeros():
    site, load, operands = case("mxfp4", "dense")
    assert site.graph.outputs[0].dtype == FP4
    dirty = launch_of(site, load, spoil=lambda outs: as_bytes(outs[1])[-1:].fill_(1))
    assert "padding" in Expected(site, operands, load).check(dirty)
