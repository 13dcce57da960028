"""What the launchers pass on: the arguments at each row count, and every field of the operands."""

import collections
import dataclasses

import pytest
import torch

from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels.contract import Operands, Routing
from gemmtune.kernels.cute import launch as cute_launch
from gemmtune.kernels.cute.kernel import CuteKernel
from gemmtune.kernels.epilogue.split import passes_of
from gemmtune.kernels.launch_args import TensorArg, output_by_rows, output_spec
from gemmtune.kernels.layout import DTYPES
from gemmtune.kernels.moe.permute import after_gather
from gemmtune.kernels.tl import finish
from gemmtune.kernels.tl import launch as triton_launch
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.workloads.inputs import make_operands
from support.epilogues import EPILOGUES, expert_bias, with_epilogue
from support.kernels import BUSY_EPILOGUE, load_of, site_of

KERNELS = TritonKernel(tma=True), TritonKernel(tma=False), CuteKernel()
FORMS = "dense", "batched", "ragged_m", "ragged_n", "ragged_k"
# Single rows, both sides of a block of 128, neighbours that share a binding, and a return to 1.
ROWS = 1, 2, 3, 4, 127, 128, 129, 131, 70_001, 70_000, 127, 1
PITCH = 1 << 17  # of every matrix, so that no stride changes with the rows


class Recorder:
    """Stands for a loaded kernel of either family. A tensor's layout stands for its address."""

    blocks_per_sm = 1

    def __init__(self):
        self.calls = []

    def pointer(self, tensor):
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype

    def describer(self, slot, shape, strides):
        return lambda tensor, rows: (
            slot,
            [n or rows for n in shape],
            strides,
            self.pointer(tensor),
        )

    def launch(self, blocks, arguments):
        self.calls.append((blocks, list(arguments)))

    def __call__(self, arguments, stream):
        self.calls.append(list(arguments))


@pytest.fixture
def recorder(monkeypatch):
    program = Recorder()
    for module in (triton_launch, finish):
        monkeypatch.setattr(module, "load_program", lambda *_: program)
    monkeypatch.setattr(cute_launch, "_address", lambda number: TensorArg(number, program.pointer))
    monkeypatch.setattr(cute_launch, "host_function", lambda _: program)
    monkeypatch.setattr(cute_launch, "current_raw_stream", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return program


def matrix(groups, height, width, dtype, turned=False):
    strides = (*[PITCH * PITCH] * len(groups), *((1, PITCH) if turned else (PITCH, 1)))
    shape = *groups, height, width
    return torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device="meta")


def operands_at(site, graph, rows):
    (m, n, k), form, stack = site.sizes(rows), site.form, (site.groups,)
    tokens = -(-rows // (site.top_k or 1))
    a_m, _, a_k = site.sizes(tokens if site.routed == "a" else rows)
    b_k = tokens if site.routed == "b" else k
    a = matrix(stack * (form in ("batched", "ragged_n")), a_m, a_k, site.dtype, site.a_major == "m")
    b = matrix(stack * (form in ("batched", "ragged_m")), b_k, n, site.dtype, site.b_major == "k")
    captures = []
    for each in graph.captures:
        height, width = graph.shape_of(each, m, n)
        groups = stack * (each.per_group or form in ("batched", "ragged_k"))
        sizes = height if each.by_row else 1, width if each.by_column else 1
        captures.append(matrix(groups, *sizes, each.dtype))
    offs, sources = (torch.empty(size, dtype=torch.int32, device="meta") for size in (stack, rows))
    routing = Routing(sources, None) if site.top_k else None
    return Operands(a, b, offs if site.ragged else None, captures, [0.5] * graph.scalars, routing)


def gemms_of(site):
    """A way to make each kind of GEMM that the site has, with the graph that it runs."""
    for kernel in KERNELS:
        space = [] if kernel.declines(site, H100) else kernel.space(site, H100)
        names = "tma_store", "swap_ab", "gather", "cluster_m"
        kinds = {(*map(c.get, names), c.get("split_k", 1) > 1): c for c in reversed(space)}
        for config in kinds.values():
            if site.top_k and not config.get("gather"):
                continue
            if isinstance(kernel, CuteKernel):
                graph = cute_launch.variant_for(site, config).graph
                yield lambda c=config: cute_launch.Gemm(site, c, H100), graph
            else:
                options = site, config, H100, kernel.tma
                graph = triton_launch.gemm_entry_for(*options).graph
                yield lambda options=options: triton_launch.Gemm(*options), graph


def check_every_row_count(recorder, site):
    def call(launch, operands):
        outs = launch(operands, torch.empty_strided)
        return recorder.calls.pop(), [recorder.pointer(out) for out in outs]

    gemms = list(gemms_of(site))
    assert gemms
    for make, graph in gemms:
        calls = {rows: operands_at(site, graph, rows) for rows in ROWS}
        reused = [make(), *(make().bound_to(calls[rows]) for rows in (1, 3, 131))]
        for rows in ROWS:
            expected = call(make(), calls[rows])
            for launch in reused:
                assert call(launch, calls[rows]) == expected, rows


@pytest.mark.parametrize("majors", ["kk", "kn", "mk", "mn"])
@pytest.mark.parametrize("form", FORMS)
def test_a_new_row_count_gets_the_arguments_of_a_new_binding(recorder, form, majors):
    check_every_row_count(recorder, site_of(form, majors, n=256, k=1024))
    check_every_row_count(recorder, site_of(form, majors, n=256, epilogue=BUSY_EPILOGUE))


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("form", ["dense", "ragged_m"])
def test_so_does_one_with_an_epilogue(recorder, form, name):
    check_every_row_count(recorder, with_epilogue(site_of(form, n=256), EPILOGUES[name]))


@pytest.mark.parametrize("function", [None, EPILOGUES["swiglu"], expert_bias])
@pytest.mark.parametrize("top_k", [1, 3])
def test_so_does_one_that_gathers(recorder, top_k, function):
    site = site_of("ragged_m", n=256)
    site = with_epilogue(site, function) if function else site
    check_every_row_count(recorder, dataclasses.replace(site, top_k=top_k))


@pytest.mark.parametrize("routed", ["a", "b"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_so_does_one_that_gathers_along_k(recorder, top_k, routed):
    check_every_row_count(recorder, site_of("ragged_k", "mn", n=256, top_k=top_k, routed=routed))


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(("form", "majors"), [("dense", "kk"), ("dense", "mn"), ("ragged_m", "kk")])
def test_the_short_cuts_to_an_output_s_layout_agree_with_the_long_way(form, majors, name):
    site = with_epilogue(site_of(form, majors, m=256, n=256), EPILOGUES[name])
    graph = passes_of(site.graph, (64, 64)).steps[0].graph
    for output in graph.outputs:
        by_rows = output_by_rows(site, graph, output)
        for rows in ROWS:
            assert by_rows(rows) == output_spec(site, graph, output, *site.sizes(rows)[:2])


def test_a_capture_that_the_groups_share_is_not_bound_as_one_that_they_do_not(recorder):
    site = site_of("batched", n=256, epilogue=BUSY_EPILOGUE)
    for make, graph in gemms_of(site):
        own, gemm = operands_at(site, graph, 64), make()
        shared = own._replace(captures=[capture[:1] for capture in own.captures])
        for launch, operands in ((gemm, own), (gemm, shared), (make(), shared)):
            launch(operands, torch.empty_strided)
        assert recorder.calls[-2] == recorder.calls[-1]


# Operands with one more field, as they will be when a GEMM takes scales.
Wider = collections.namedtuple("Wider", [*Operands._fields, "extra"])


def widened(site: Site):
    operands = make_operands(site, load_of(site, [8, 0, 8, 0]), torch.device("cpu"))
    return Wider(*operands, extra="kept")


def spy(monkeypatch, owner, name, seen):
    """Record the `extra` field of the operands of each call."""
    function = getattr(owner, name)

    def recording(*arguments):
        seen.extend(getattr(each, "extra", None) for each in arguments if hasattr(each, "offs"))
        return function(*arguments)

    monkeypatch.setattr(owner, name, recording)


def test_a_new_field_of_the_operands_survives_a_gather():
    site = site_of("ragged_m", top_k=2)
    launch = after_gather(lambda operands, _: operands.extra, site, H100, in_torch=True)
    assert launch(widened(site), torch.empty_strided) == "kept"


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("name", ["swiglu", "layer norm", "delayed fp8"])
def test_a_new_field_reaches_the_gemm_and_every_later_pass(recorder, monkeypatch, name, split_k):
    site, seen = with_epilogue(site_of("dense", n=1024, k=1024), EPILOGUES[name]), []
    spy(monkeypatch, triton_launch.Gemm, "arguments", seen)
    spy(monkeypatch, finish._PassLaunch, "__call__", seen)
    kernel = TritonKernel(tma=False)
    config = next(c for c in kernel.space(site, H100) if c["split_k"] == split_k)
    kernel.load(site, config, H100)(widened(site), torch.empty_strided)
    assert seen == ["kept"] * len(recorder.calls) != []


def test_a_new_field_reaches_the_cute_gemm(recorder, monkeypatch):
    site, seen = with_epilogue(site_of("dense", n=1024), EPILOGUES["delayed fp8"]), []
    spy(monkeypatch, cute_launch.Gemm, "arguments", seen)
    kernel = CuteKernel()
    kernel.load(site, kernel.space(site, H100)[0], H100)(widened(site), torch.empty_strided)
    assert seen == ["kept"]


@pytest.mark.parametrize(
    ("kernel", "settings", "blocks"),
    [
        (KERNELS[0], {"persistent": True}, [132, 117, 1, 132]),
        (KERNELS[0], {"persistent": 5, "block_m": 128, "block_n": 128}, [660, 117, 1, 660]),
        (KERNELS[0], {"persistent": False, "block_m": 128, "block_n": 256}, [512] * 4),
        (KERNELS[2], {"cluster_n": 1}, [132, 117, 1, 132]),
        (KERNELS[2], {"cluster_n": 2}, [132, 116, 2, 132]),
    ],
)
def test_a_persistent_launch_follows_torch_s_carve_out(recorder, kernel, settings, blocks):
    site = site_of("dense", n=256)
    config = next(c for c in kernel.space(site, H100) if settings.items() <= c.items())
    launch, found = kernel.load(site, config, H100), []
    try:
        for carveout in (None, 15, 1000, -4):
            torch._C._set_sm_carveout_experimental(carveout)
            launch(operands_at(site, site.graph, 65536), torch.empty_strided)
            call = recorder.calls.pop()
            found.append(call[cute_launch._BLOCKS if kernel.family == "cute" else 0])
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert found == blocks
