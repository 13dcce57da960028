"""The kernels between the layer's GEMMs, and the sites that gather."""

import dataclasses
from typing import get_args
from unittest import mock

import pytest
import torch

from gemmtune.core.dtypes import E8M0, InputDtype
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.moe import permute, quantise, sort
from gemmtune.search.measure import worker
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.models import Model
from support.contract import assert_repeatable
from support.experts import routed
from support.kernels import (
    KERNELS,
    ON_GPU,
    TORCH_DEVICE,
    covering,
    device,
    fault_of,
    load_of,
    site_of,
)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "routing", "dtype"),
    [
        (1, 1, 1, "even", torch.int32),
        (64, 9, 8, "padded", torch.int64),
        (512, 3, 8, "one expert", torch.int32),
        (700, 33, 3, "padded", torch.int32),
        (1367, 5, 3, "padded", torch.int64),
        (2560, 4, 2, "one expert", torch.int64),
        (2100, 4, 2, "empty", torch.int32),
        (1100, 4096, 5, "skewed", torch.int64),
        pytest.param(8192, 512, 10, "skewed", torch.int64, marks=pytest.mark.gpu),
        pytest.param(100_000, 60, 7, "padded", torch.int32, marks=pytest.mark.gpu),
    ],
)
def test_routing_is_a_stable_sort(tokens, experts, top_k, routing, dtype):
    ids = routed(routing, tokens, experts, top_k).to(dtype)
    if dtype == torch.int64:
        ids[0, 0] = 2**32
    flat = ids.flatten().tolist()
    order = sorted((i for i, e in enumerate(flat) if 0 <= e < experts), key=flat.__getitem__)
    expected = torch.full((len(flat),), -1)
    expected[order] = torch.arange(len(order))
    sizes = ids.flatten()[order].bincount(minlength=experts)

    ids = ids.to(TORCH_DEVICE)
    for offs, (sources, places, *_) in (
        sort.Router(dtype, experts, device())(ids),
        sort.route_in_torch(ids, experts),
    ):
        assert offs.tolist() == sizes.cumsum(0).tolist()
        assert places.flatten().tolist() == expected.tolist()
        assert sources[: len(order)].tolist() == [i // top_k for i in order]


@pytest.mark.parametrize(("width", "top_k"), [(1, 1), (40, 3), (1030, 2), (2880, 19)])
def test_rows_go_out_and_come_back(width, top_k):
    count, tokens = 21, permute.Tokens("bfloat16", width, top_k)
    ids = routed("padded", count, 20, top_k).to(TORCH_DEVICE)
    offs, (sources, places, *_) = sort.route_in_torch(ids, 20)
    live, used = int(offs[-1]), places >= 0
    x = permute.empty_rows(torch.empty(1, width, device=TORCH_DEVICE).bfloat16(), count).normal_()
    weights = torch.randn(count, top_k, device=TORCH_DEVICE)
    copies = permute.empty_rows(x, count * top_k).fill_(torch.nan)
    by_row = torch.full((count * top_k, 1), torch.nan, device=TORCH_DEVICE)

    permute.Move(permute.gather_entry(tokens, device()), device())(x, copies, places)
    assert torch.equal(copies[:live], x[sources[:live]])
    assert copies[live:].isnan().all()

    found, entry = torch.full_like(sources, -1), permute.invert_entry(tokens, device(), "float32")
    permute.Invert(entry, device())(places, weights, found, by_row)
    assert found.tolist() == sources[:live].tolist() + [-1] * (len(found) - live)
    assert torch.equal(by_row[places[used], 0], weights[used])

    out, back = x.new_full(x.shape, torch.nan), torch.full_like(weights, torch.nan)
    parts = torch.randint(9, (len(copies), 99), device=TORCH_DEVICE).float()[:, : 1 + width % 77]
    entry = permute.combine_entry(tokens, device(), "float32", "float32")
    permute.Move(entry, device())(copies, out, places, weights, (parts, back))
    assert torch.equal(back, parts.sum(1)[places].where(used, 0))
    torch.testing.assert_close(out, (x * (weights * used).sum(1, keepdim=True)).bfloat16())


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("step", ["gate_up training", "down dgrad"])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_takes_the_layers_sites(name, step):
    model = Model("small", hidden=128, intermediate=64, experts=4, top_k=3)
    kernel, site = KERNELS[name], layer_sites(model, "bfloat16", backward=True)[step]
    assert kernel.declines(site, device()) is None
    config = kernel.default(site, 4000, device())
    assert fault_of(kernel, site, config, load_of(site, (9, 0, 70, 1), tail=5)) is None


@pytest.mark.parametrize("name", sorted(KERNELS.keys() & {"triton.pointer", "cute.hopper"}))
def test_a_kernel_gathers_in_its_loads_or_after_a_pass(name):
    kernel, site = KERNELS[name], site_of("ragged_m", top_k=3)
    load = load_of(site, (530, 0, 257, 1) if ON_GPU else (9, 0, 70, 1), tail=5)
    gathering = [config for config in kernel.space(site, device()) if config["gather"]]
    configs = covering(gathering, most=None if ON_GPU else 3)
    for config in (*configs, configs[0] | {"gather": False}):
        assert fault_of(kernel, site, config, load) is None, config


@pytest.mark.sampled(0.4)
@pytest.mark.parametrize(("routed", "top_k"), [("a", 3), ("b", 3), ("a", 80), ("b", 80)])
@pytest.mark.parametrize("name", KERNELS)
def test_a_weight_gradient_reads_either_operand_through_the_routing(name, routed, top_k):
    kernel, site = KERNELS[name], site_of("ragged_k", "mn", top_k=top_k, routed=routed)
    load = load_of(site, (9, 0, 65, 1), tail=5)
    assert fault_of(kernel, site, kernel.default(site, load.rows, device()), load) is None


@pytest.mark.parametrize(
    ("form", "majors", "options", "cause"),
    [
        ("ragged_k", "kn", {"top_k": 2}, "gathers 0 to 0 rows"),
        ("ragged_k", "mn", {"top_k": 2, "b_scaling": Scaling(1, WHOLE)}, "gathers 0 to 0 rows"),
        ("ragged_m", "kk", {"top_k": 2, "routed": "b"}, "only in a weight gradient"),
        ("ragged_k", "mn", {"routed": "b"}, "only in a weight gradient"),
        ("ragged_m", "kk", {"shares_pass": True}, "no pass to share"),
    ],
)
def test_a_site_that_no_routing_fits_is_refused(form, majors, options, cause):
    with pytest.raises(InputError, match=cause):
        site_of(form, majors, **options)


def test_the_tuner_and_the_model_both_charge_half_of_a_shared_pass(monkeypatch):
    kernel, alone = KERNELS["triton.pointer"], site_of("ragged_m", k=4096, top_k=8)
    shared, load = dataclasses.replace(alone, shares_pass=True), load_of(alone, [8192] * 4)
    configs = [kernel.space(alone, H100)[0] | {"gather": gather} for gather in (False, True)]
    before, after = (kernel.costs_us(site, [load], configs, H100)[0] for site in (alone, shared))
    saved_us = (before - after).tolist()
    assert saved_us == [pytest.approx(32768 * 8192 / 3e6 / 2, rel=0.2), 0]

    session, candidates = worker.DeviceSession(), [Candidate(kernel.name, c) for c in configs]
    expected = mock.Mock(site=shared, check_inputs=lambda: None)
    vars(session).update(_expected=[expected], _loads=[load], _spec=H100)
    vars(session).update(_launches=dict.fromkeys(candidates, print))
    monkeypatch.setattr(worker, "time_interleaved", lambda *_, **__: [[900.0]] * 2)
    monkeypatch.setattr(worker, "conditions_of", lambda _: None)
    timed_us = [by_load[0][0] for by_load in session.time(candidates, 1).samples_us]
    assert timed_us == pytest.approx([900 - us for us in saved_us])


def test_gemms_that_share_a_pass_read_the_same_copies():
    sites = site_of("ragged_m", k=72, top_k=3), site_of("ragged_k", "mn", top_k=3)
    first = make_operands(sites[0], load_of(sites[0], (9, 0, 20, 1)), TORCH_DEVICE)
    for shared in ([], None):
        routed = first._replace(routing=first.routing._replace(shared=shared))
        dgrad, wgrad = (
            permute.after_gather(lambda rows, _: rows.a, site, device())(call, torch.empty_strided)
            for site, call in zip(sites, (routed, routed._replace(a=first.a.mT)), strict=True)
        )
        assert torch.equal(dgrad, wgrad.mT)
        assert (dgrad.data_ptr() == wgrad.data_ptr()) == (shared is not None)


@pytest.mark.parametrize("dtype", get_args(InputDtype))
def test_the_pass_gathers_tokens_of_every_dtype(dtype):
    kernel, site = KERNELS["triton.pointer"], site_of("ragged_m", k=208, top_k=3, dtype=dtype)
    if reason := kernel.declines(site, device()):
        pytest.skip(reason)
    config = next(config for config in kernel.space(site, device()) if not config["gather"])
    assert fault_of(kernel, site, config, load_of(site, (9, 0, 20, 1), tail=5)) is None


@pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")
def test_cute_does_not_gather_rows_that_end_inside_16_bytes():
    space = KERNELS["cute.hopper"].space(site_of("ragged_m", k=75, top_k=3), device())
    assert {config["gather"] for config in space} == {False}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(KERNELS.keys() & {"triton.pointer", "cute.hopper"}))
def test_gathering_many_tiles_a_block_gives_the_same_bits_every_time(name):
    model = Model("wide", hidden=1096, intermediate=776, experts=40, top_k=3)
    kernel, site = (
        KERNELS[name],
        layer_sites(model, "bfloat16", backward=True)["gate_up training"],
    )
    assert_repeatable(
        kernel, site, covering([c for c in kernel.space(site, device()) if c["gather"]], most=8)
    )


@pytest.mark.parametrize("scaling", [Scaling(1, 32, E8M0), Scaling(1, 128), Scaling(1, WHOLE)])
def test_the_pass_gathers_each_tokens_scales(scaling):
    site = site_of("ragged_m", k=2200, top_k=3, a_scaling=scaling)
    operands = make_operands(site, load_of(site, (9, 0, 20, 1), tail=5), TORCH_DEVICE)
    launch = permute.after_gather(lambda rows, _: [rows.a, rows.a_scale], site, device())
    found = launch(operands, torch.empty_strided)
    for rows, tokens in zip(found, (operands.a, operands.a_scale), strict=True):
        assert torch.equal(as_bytes(rows)[:30], as_bytes(tokens)[operands.routing.sources[:30]])


@pytest.mark.parametrize(
    ("count", "width", "block", "dtype"),
    [(1, 256, 128, "bfloat16"), (40, 75, 32, "float16"), (9, 40, 64, "float32")]
    + [(count, 7168 if ON_GPU else 136, 128, "bfloat16") for count in (1500, 2100)],
)
def test_tokens_are_quantised_alone_or_as_they_are_routed(count, width, block, dtype):
    ids = routed("padded", count, 3, 2).to(TORCH_DEVICE)
    like = torch.empty(1, width, dtype=getattr(torch, dtype), device=TORCH_DEVICE)
    x = permute.empty_rows(like, count).normal_()
    x *= torch.logspace(-3, 3, count, device=TORCH_DEVICE)[:, None]
    x[0, :block], x[-1, -1] = 0, torch.nan
    # On a GPU, torch divides by a number through its reciprocal.
    expected = quantise.quantise_in_torch(x.cpu(), block)
    tokens = permute.Tokens(dtype, width, 2)
    router = quantise.QuantisingRouter(ids.dtype, 3, tokens, block, device())
    offs, (_, places, *_), *together = router(ids, x)
    for found in (together, quantise.Quantiser(tokens, block, device())(x)):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.stride(0) == theirs.stride(0)
            ours, theirs = ours.float().cpu(), theirs.float()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    right_offs, right = sort.route_in_torch(ids, 3)
    assert torch.equal(offs, right_offs)
    assert torch.equal(places, right.places)
