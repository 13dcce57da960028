"""Floors and roofs follow the operands' dtype."""

import pytest

from gemmtune.core.hardware import Work, roof_of
from gemmtune.core.problem import Load, Site
from gemmtune.core.target import H100, Device
from gemmtune.kernels.cost_model import floor_us

LOAD = Load(8192)
BF16, FP8 = (Site("dense", dtype, None, 8192, 8192) for dtype in ("bfloat16", "float8_e4m3fn"))


def test_the_floor_of_a_large_fp8_product_is_half_that_of_bf16():
    assert floor_us(FP8, LOAD, H100) == pytest.approx(floor_us(BF16, LOAD, H100) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("device", "tflops"), [(H100, 1978), (Device("NVIDIA A100-SXM4-80GB", 80, 108), 312)]
)
def test_fp8_is_judged_by_the_rate_that_the_card_has_for_it(device, tflops):
    work = Work.of(FP8, {LOAD: 2 * 8192**3 / (tflops * 1e6)})
    assert roof_of(device, []).floor_share(work) == pytest.approx(1)


def test_an_fp8_winner_does_not_raise_the_bf16_roof_of_an_unknown_card():
    works = [Work.of(BF16, {LOAD: 2000.0}), Work.of(FP8, {LOAD: 1000.0})]
    roof = roof_of(Device("new card", 100, 148), works)
    assert [roof.floor_share(work) for work in works] == pytest.approx([1, 1])
