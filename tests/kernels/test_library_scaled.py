"""The library at scaled and paired sites: by torch's scaled kernels, or by dequantising."""

from dataclasses import replace

import pytest
import torch

from gemmtune.core.buckets import bucket_of
from gemmtune.core.dtypes import E4M3, E8M0
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100, Device
from gemmtune.kernels.library import fp8, widened
from gemmtune.kernels.library import kernel as library
from gemmtune.search.verify.check import Expected
from gemmtune.search.verify.edge_cases import edge_loads
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.loads import synthetic_task
from support.epilogues import EPILOGUES, with_epilogue
from support.kernels import TORCH_DEVICE, device, load_of, site_of
from support.products import reference

A100, B200 = Device("NVIDIA A100", 80, 108, 166_912), Device("NVIDIA B200", 100, 148)
TOKENS, BLOCKS, LINES, TENSOR = (Scaling(*s) for s in ((1, 32), (64, 32), (1, WHOLE), [WHOLE] * 2))
SWIGLU = with_epilogue(site_of("ragged_m"), EPILOGUES["swiglu"]).epilogue


def scaled(form, a, b, majors="kk", **options):
    options = {"dtype": E4M3} | options if a and b else options
    return site_of(form, majors, a_scaling=a, b_scaling=b, **options)


SITES = [
    scaled("ragged_m", TOKENS, BLOCKS, top_k=3),
    scaled("ragged_m", TOKENS, BLOCKS, epilogue=SWIGLU, b_pair="n"),
    scaled("ragged_m", None, BLOCKS, "kn", b_pair="k"),
    scaled("ragged_m", None, Scaling(1, 32, E8M0), dtype="float16"),
    scaled("ragged_m", None, None, epilogue=SWIGLU, b_pair="n"),
    scaled("ragged_m", None, None, "kn", b_pair="k", k=150),
    scaled("ragged_n", BLOCKS, TOKENS),
    scaled("ragged_k", TOKENS, None, "mn"),
    scaled("ragged_m", LINES, LINES, "mn"),
    scaled("batched", TENSOR, LINES, "kn"),
    scaled("dense", LINES, BLOCKS, aligned=False),
]


def on_meta(operands):
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.new_empty_strided(t.shape, t.stride(), device="meta"), operands
    )


def call_at(site):
    load = load_of(site, [0, 67, 3, 20], 9)
    return make_operands(site, load, TORCH_DEVICE), load


@pytest.mark.parametrize("site", SITES, ids=lambda site: site.describe())
def test_dequantising_in_parts_is_right_on_every_kind_of_device(monkeypatch, site):
    monkeypatch.setattr(widened, "SLICE_BYTES", 48 * 200 * 4 * 12)
    expected = Expected(site, *call_at(site))
    for model, capturing in ((device(), False), (A100, False), (A100, True), (B200, False)):
        monkeypatch.setattr(library, "_is_capturing", lambda _, capturing=capturing: capturing)
        assert expected.check(library.LibraryKernel().load(site, {}, model)) is None, model


@pytest.mark.parametrize("site", SITES[2:4] + SITES[5:], ids=lambda site: site.describe())
def test_on_hopper_nothing_is_read_on_the_host(site):
    """A meta tensor has no values, so reading one raises."""
    operands = on_meta(call_at(site)[0])
    assert library.LibraryKernel().load(site, {}, H100)(operands, torch.empty_strided)[0].is_meta


def assert_one_call_of_torchs_kernel(monkeypatch, site):
    """With no Hopper, torch's meta kernel checks the arguments, and a stand-in uses them."""
    calls, aten = [], fp8.aten_scaled_mm

    def stand_in(a, b, a_scale, b_scale, offs, fast):
        out = aten(*on_meta((a, b, a_scale, b_scale, offs)))
        if site.form == "ragged_k":
            scales = a_scale.view(site.groups, -1, 1) * b_scale.view(site.groups, 1, -1)
            exact = reference(a, b, offs) * scales
        else:
            if site.form != "dense":
                a_scale, b_scale = a_scale[..., None], b_scale[..., None, :]
            exact = reference(a.float() * a_scale, b.float() * b_scale, offs)
        out = torch.empty_like(out, device=a.device)
        out[tuple(map(slice, exact.shape))] = exact
        return out

    kernel = aten if device().is_hopper else stand_in
    monkeypatch.setattr(
        fp8, "aten_scaled_mm", lambda *call, fast: calls.append(fast) or kernel(*call, fast=fast)
    )
    load = load_of(site, [0, 67, 3, 20], 9)
    load = load.padded() if site.padded else load
    expected = Expected(site, make_operands(site, load, TORCH_DEVICE), load)
    assert expected.check(library.LibraryKernel().load(site, {}, H100)) is None
    assert calls == [site.fast_accum]


@pytest.mark.parametrize("form", ["dense", "batched", "ragged_m", "ragged_n"])
@pytest.mark.parametrize(("a", "b"), [(LINES, LINES), (TENSOR, LINES), (TENSOR, TENSOR)])
def test_torchs_scaled_kernel_runs_where_it_has_one(monkeypatch, form, a, b):
    site = replace(scaled(form, a, b, n=144, k=208), padded=form == "ragged_n")
    assert_one_call_of_torchs_kernel(monkeypatch, site)


WEIGHT_GRADIENT = site_of("ragged_k", "kk", dtype=E4M3, n=144, epilogue=fp8.GROUP_SCALES)


@pytest.mark.parametrize("fast", [False, True])
def test_torchs_kernel_applies_the_scales_of_a_weight_gradient(monkeypatch, fast):
    site = replace(WEIGHT_GRADIENT, padded=True, fast_accum=fast)
    assert_one_call_of_torchs_kernel(monkeypatch, site)


def test_offsets_that_torch_may_assert_on_never_reach_it():
    assert library.LibraryKernel().declines(WEIGHT_GRADIENT, H100)
    assert not fp8.has_kernel(scaled("ragged_n", LINES, LINES, k=208), H100)


@pytest.mark.parametrize("rows", [16, 48, 97, 1000, 32768])
def test_a_padded_site_is_tuned_and_verified_on_padded_loads(rows):
    task = synthetic_task(replace(WEIGHT_GRADIENT, padded=True), rows)
    for load in (*task.loads, *edge_loads(task.problem)):
        assert bucket_of(load.rows) == task.problem.bucket
        assert [size % 16 for size in (load.rows, *load.sizes)] == [0] * 5
        assert load.padded() == load
