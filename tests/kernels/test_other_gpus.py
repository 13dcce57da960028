"""Off Hopper the library runs, takes every call, and launches no kernel of ours.

It is made of torch's ops, so it runs here on whatever device there is, under another card's name.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.problem import Load
from gemmtune.core.target import H100, Device
from gemmtune.kernels import registry
from gemmtune.kernels.library import grouped
from gemmtune.kernels.library import kernel as library
from gemmtune.kernels.moe import permute, sort
from gemmtune.kernels.tl import program
from gemmtune.kernels.tl.binary import TritonBuild
from gemmtune.runtime import devices, winners
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands
from support import experts, products
from support.epilogues import EPILOGUES, expert_bias, with_epilogue
from support.kernels import BUSY_EPILOGUE, TORCH_DEVICE, load_of, site_of

T4, A100 = Device("Tesla T4", 75, 40, 65_536), Device("NVIDIA A100", 80, 108, 166_912)
L40, RTX5090 = Device("NVIDIA L40", 89, 142, 101_376), Device("RTX 5090", 120, 170, 101_376)
B200, B300 = Device("NVIDIA B200", 100, 148), Device("NVIDIA B300", 103, 148)
RAGGED = ["ragged_m", "ragged_n", "ragged_k"]
SITES = [
    *(site_of(form, majors) for form in RAGGED for majors in ("kk", "mn")),
    site_of("ragged_m", dtype="float16", k=75, n=67, aligned=False),
    site_of("ragged_k", "mn", dtype="float32"),
    site_of("ragged_m", dtype="float8_e4m3fn", k=272),
    site_of("batched", "kn", dtype="float8_e4m3fn", k=272, n=144),
    site_of("ragged_m", top_k=3),
    site_of("dense", epilogue=BUSY_EPILOGUE),
    site_of("ragged_k", "mn", epilogue=BUSY_EPILOGUE),
    with_epilogue(site_of("ragged_m"), expert_bias),
    *(
        with_epilogue(site_of("ragged_m", n=320), EPILOGUES[name])
        for name in ("swiglu", "mxfp4", "column statistics")
    ),
]
CUDA = torch.device("cuda", 0)


def name_of(value):
    return value.name if isinstance(value, Device) else value.describe()


@pytest.fixture(autouse=True)
def no_kernel_loads(monkeypatch):
    def refuse(entry, *_):
        pytest.fail(f"{entry.function} was loaded")

    for name in ("binary_for", "CudaProgram", "InterpretedProgram"):
        monkeypatch.setattr(program, name, refuse)
    monkeypatch.setattr(TritonBuild, "compile", lambda build: refuse(build.entry))
    monkeypatch.delenv("GEMMTUNE_KERNEL", raising=False)
    caches = devices.device_spec, devices._warn_of_stock_torch, library._warn_of_tiles
    for cache in caches:
        cache.cache_clear()
    winners.clear()
    yield
    devices.device_spec.cache_clear()
    winners.clear()


def pretend(monkeypatch, model):
    monkeypatch.setattr(devices, "describe_device", lambda device: model)


@pytest.mark.parametrize("model", [T4, A100, L40, B200, B300, RTX5090], ids=name_of)
def test_the_library_is_the_default_at_every_site(model):
    for site in (*SITES, site_of("ragged_m", groups=5000)):
        for count in (1, 32_768):
            assert registry.default_candidate(site, count, model).family == "library", site


def test_triton_can_still_be_tuned_or_asked_for():
    for model in (A100, L40, B200):
        assert registry.default_candidate(SITES[0], 64, model, "triton").family == "triton"
    h200 = dataclasses.replace(H100, name="NVIDIA H200")
    assert registry.default_candidate(SITES[0], 64, h200).family == "triton"


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("site", SITES, ids=name_of)
def test_the_library_is_right_with_no_kernel_of_ours(monkeypatch, site, capturing):
    monkeypatch.setattr(library, "_is_capturing", lambda _: capturing)
    kernel, load = library.LibraryKernel(), load_of(site, [0, 67, 3, 20], 9)
    operands = make_operands(site, load, TORCH_DEVICE)
    kernel.compile(site, {}, A100)
    assert Expected(site, operands, load).check(kernel.load(site, {}, A100)) is None


@pytest.mark.parametrize("site", SITES, ids=name_of)
def test_under_capture_nothing_is_read_on_the_host(monkeypatch, caplog, site):
    """A meta tensor has no values, so reading one raises."""
    monkeypatch.setattr(library, "_is_capturing", lambda _: True)
    operands = make_operands(site, load_of(site, [0, 67, 3, 20], 9), TORCH_DEVICE)
    operands = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), operands)
    launch = library.LibraryKernel().load(site, {}, A100)
    for _ in range(2):
        assert len(launch(operands, torch.empty_strided)) == len(site.graph.outputs)
    assert caplog.text.count("CUDA graph") == site.ragged


def test_routing_and_moving_rows_read_nothing_on_the_host():
    ids, x = torch.empty(9, 2, dtype=torch.int64, device="meta"), torch.empty(9, 8, device="meta")
    weights, by_row, copies = x[:, :2], x.new_empty(18, 1), x.new_empty(18, 8)
    offs, (sources, places, *_) = sort.route_in_torch(ids, 4)
    permute.invert_in_torch(places, weights, sources, by_row)
    permute.gather_in_torch(x, copies, places)
    permute.combine_in_torch(copies, x, places, weights, (by_row, weights))
    assert (offs.shape, places.shape) == ((4,), (9, 2))


@pytest.mark.parametrize("form", RAGGED)
@pytest.mark.parametrize(
    "sizes", [[0, 0, 0, 0], [0, 0, 1, 0], [61, 0, 0, 0], [1, 17, 17, 26], [1] * 3 + [0] * 40]
)
def test_tiles_cover_any_load_in_any_batches(monkeypatch, form, sizes):
    monkeypatch.setattr(library, "_is_capturing", lambda _: True)
    monkeypatch.setattr(grouped, "BATCH_BYTES", 3 * 24 * 16 * 2)
    site = site_of(form, m=24, n=16, k=24, groups=len(sizes))
    load = Load(max(sum(sizes), 2), tuple(sizes))
    expected = Expected(site, make_operands(site, load, TORCH_DEVICE), load)
    assert expected.check(library.LibraryKernel().load(site, {}, A100)) is None


@pytest.mark.parametrize("multiply", [grouped.multiply_in_loop, grouped.multiply_in_tiles])
def test_one_groups_infinity_stays_in_that_group_and_bad_offsets_in_bounds(multiply):
    a, b = products.randn(8, 24), products.randn(24, 8)
    b[5] = torch.inf
    out = multiply("ragged_k", a, b, products.offsets([-3, 5, 2, 9, 900]), a.new_empty(5, 8, 8))
    expected = products.reference(a, b, products.offsets([0, 5, 5, 9, 24]))
    products.assert_near(out[[0, 1, 2, 4]], expected[[0, 1, 2, 4]])
    assert not out[3].isfinite().any()


@pytest.mark.parametrize(("model", "grouped_kernel"), [(B200, 1), (B300, 1), (RTX5090, 0), (T4, 0)])
def test_atens_grouped_kernel_runs_where_it_has_one(monkeypatch, model, grouped_kernel):
    calls = []
    monkeypatch.setattr(library, "aten_grouped_mm", lambda *operands: calls.append(operands))
    site = site_of("ragged_m", dtype="bfloat16")
    operands = make_operands(site, load_of(site, [8, 8, 8, 8]), TORCH_DEVICE)
    library.LibraryKernel().load(site, {}, model)(operands, torch.empty_strided)
    assert len(calls) == grouped_kernel


@pytest.mark.parametrize("form", RAGGED)
def test_the_ops_and_their_gradients_with_a_tail(monkeypatch, form):
    pretend(monkeypatch, A100)
    a, b, offs = products.operands(form)
    leaves = a.requires_grad_(), b.requires_grad_()
    got = products.live(gemmtune.grouped_mm(a, b, offs, F.silu), form)
    expected = F.silu(products.reference(a, b, offs))
    products.assert_near(got, expected)
    grads = (torch.autograd.grad(out.sum(), leaves) for out in (got, expected))
    for ours, theirs in zip(*grads, strict=True):
        products.assert_near(ours, theirs)


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("form", products.FORMS)
def test_the_epilogue_sees_the_unrounded_product(monkeypatch, form, capturing):
    pretend(monkeypatch, A100)
    monkeypatch.setattr(library, "_is_capturing", lambda _: capturing)
    a, b, offs = products.operands(form)
    got = products.multiply(a, b, offs, lambda acc: acc.float() * 2)
    products.assert_near(products.live(got, form), 2 * products.reference(a, b, offs), 1e-5)


@pytest.mark.parametrize("routing", ["padded", "grouped"])
def test_the_expert_layer(monkeypatch, routing):
    pretend(monkeypatch, A100)
    torch.manual_seed(0)
    # No other test has these sizes, whose plan would be remembered.
    call = experts.arguments(routing, hidden=56, experts=7, biased=True)
    exact = experts.results(experts.looped, call, torch.float32)
    for name, found in experts.results(experts.ours, call).items():
        products.assert_near(found, exact[name])


@pytest.mark.gpu
def test_a_graph_holds_the_layer_and_its_gradients_and_replays_with_new_routing(monkeypatch):
    pretend(monkeypatch, A100)
    call = experts.arguments("padded", tokens=200, hidden=72, experts=7)
    leaves = {name: call[name] for name in experts.LEAVES if name in call}
    seed = torch.randn(200, 72, generator=torch.Generator().manual_seed(1)).bfloat16().cuda()
    graph = torch.cuda.CUDAGraph()
    experts.results(experts.ours, call)
    with torch.cuda.graph(graph):
        out = experts.ours(**call)
        grads = torch.autograd.grad(out, list(leaves.values()), seed)
    call["expert_ids"].copy_(experts.routed("skewed", 200, 7, 3))
    graph.replay()
    exact = experts.results(experts.looped, call, torch.float32)
    for name, found in zip(("out", *leaves), (out.detach(), *grads), strict=True):
        products.assert_near(found, exact[name])


def with_properties(monkeypatch, hip, **properties):
    found = SimpleNamespace(multi_processor_count=304, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)


@pytest.mark.parametrize(
    ("hip", "properties"),
    [
        ("7.0", {"name": "AMD Instinct MI300X", "major": 9, "minor": 4}),
        ("7.0", {"name": "MI250", "major": 9, "minor": 0, "shared_memory_per_block_optin": 65_536}),
        (None, {"name": "Tesla T4", "major": 7, "minor": 5, "shared_memory_per_block_optin": 1}),
    ],
)
def test_rocm_and_old_cards_get_stock_torch_and_one_warning(monkeypatch, caplog, hip, properties):
    with_properties(monkeypatch, hip, **properties)
    assert all(devices.left_to_torch(torch.device("cuda", gpu)) for gpu in (0, 1, 0))
    assert [properties["name"] in record.getMessage() for record in caplog.records] == [True]
    assert not devices.runs_triton(CUDA, "triton")
    model = devices.device_spec(CUDA)
    for site in SITES:
        takers = [k.family for k in registry.all_kernels() if not k.declines(site, model)]
        assert takers == ["library"]


@pytest.mark.parametrize(("model", "by_default"), [(H100, True), (A100, False), (B200, False)])
def test_other_triton_kernels_run_off_hopper_only_if_asked(monkeypatch, caplog, model, by_default):
    pretend(monkeypatch, model)
    assert devices.runs_triton(CUDA, None) == devices.runs_triton(CUDA, "library") == by_default
    assert devices.runs_triton(CUDA, "triton")
    monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")
    assert devices.runs_triton(CUDA, None)
    assert not devices.left_to_torch(CUDA)
    assert not caplog.records
