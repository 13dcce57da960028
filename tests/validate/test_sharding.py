import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from gemmtune.core.errors import InputError
from gemmtune.validate import Operand, check_sharding
from gemmtune.workloads.sources import PlanOptions, plan

R = "replicate"
GROUPS = 4
FORMS = [(2, 3), (3, 2), (2, 2), (3, 3)]


def shapes(form, m, n, k):
    return (GROUPS, m, k)[-form[0] :], (GROUPS, k, n)[-form[1] :]


def tensor(shape, transposed, device="cpu"):
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    made = torch.zeros(stored, dtype=torch.bfloat16, device=device)
    return made.mT if transposed else made


def meta_accepts(shape, transposed):
    """Whether torch's meta function takes this operand beside one that is aligned."""
    a = tensor(shape, transposed, "meta")
    b = torch.empty(shape[-1], 8, dtype=torch.bfloat16, device="meta")
    offs = torch.empty(shape[0] if len(shape) == 3 else GROUPS, dtype=torch.int32, device="meta")
    try:
        torch._meta_registrations.meta_grouped_mm(a, b, offs)
    except RuntimeError as error:
        if "stride" not in str(error):
            raise
        return False
    return True


def pieces(shape, placements, mesh):
    parts = [torch.empty(shape, device="meta")]
    for dim, ranks in zip(placements, mesh, strict=True):
        if isinstance(dim, int):
            parts = [
                p
                for part in parts
                for p in Shard(dim)._split_tensor(part, ranks, with_padding=False)[0]
            ]
    return {tuple(part.shape) for part in parts}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mesh", [(2,), (3,), (8,), (2, 2)])
def test_shards_and_their_faults_are_those_of_torchs_meta_function(mesh, transposed):
    seen = set()
    for shape in [(32, 64), (24, 48), (31, 33), (9, 16), (4, 40, 16), (4, 1, 8)]:
        for placements in itertools.product([R, *range(len(shape))], repeat=len(mesh)):
            b = Operand((shape[-1], 8), (R,) * len(mesh))
            verdict = check_sharding(Operand(shape, placements, transposed), b, "bfloat16", mesh)
            shards = [shard for shard in verdict.shards if shard.operand == "a"]
            assert {shard.shape for shard in shards} == pieces(shape, placements, mesh)
            for shard in shards:
                assert (shard.fault is None) == meta_accepts(shard.shape, transposed), shard
                seen.add(shard.fault is None)
    assert seen == {True, False}


@pytest.fixture
def fake_mesh():
    def make(sizes):
        world = torch.Size(sizes).numel()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        return init_device_mesh("cpu", sizes)

    yield make
    dist.destroy_process_group()


def dtensor_communicates(a, b, mesh):
    def placed(operand):
        kinds = {R: Replicate(), "partial": Partial()}
        placements = [kinds[p] if p in kinds else Shard(p) for p in operand.placements]
        whole = tensor(operand.shape, operand.transposed)
        local = whole
        for p, ranks in zip(operand.placements, mesh.shape, strict=True):
            local = local.chunk(ranks, p)[0] if isinstance(p, int) else local
        local = tensor(tuple(local.shape), operand.transposed)
        return dist.tensor.DTensor.from_local(
            local, mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    offs = None
    if len(a.shape) == 2 or len(b.shape) == 2:
        offs = distribute_tensor(torch.zeros(GROUPS, dtype=torch.int32), mesh, src_data_rank=None)
    operands = placed(a), placed(b)
    with CommDebugMode() as mode:
        torch._grouped_mm(*operands, offs)
    return mode.get_total_counts() > 0


@pytest.mark.parametrize("form", FORMS)
def test_dtensor_communicates_exactly_where_the_check_says(fake_mesh, form):
    mesh, seen = fake_mesh((2,)), set()
    for size, transposed in [(32, False), (24, False), (24, True)]:
        a_shape, b_shape = shapes(form, size, size, size)
        for pa, pb in itertools.product(*([R, "partial", *range(dims)] for dims in form)):
            a, b = Operand(a_shape, (pa,)), Operand(b_shape, (pb,), transposed)
            replicated = check_sharding(a, b, "bfloat16", (2,)).replicated
            assert (replicated is not None) == dtensor_communicates(a, b, mesh), (a, b)
            seen.add(replicated is None)
    assert seen == {True, False}


@pytest.mark.parametrize(("k", "replicated"), [(32, False), (16, True)])
def test_two_mesh_dimensions_cut_one_axis_twice(fake_mesh, k, replicated):
    a, b = Operand((8, k), (1, 1)), Operand((GROUPS, k, 8), (1, 1))
    assert bool(check_sharding(a, b, "bfloat16", (2, 2)).replicated) == replicated
    assert dtensor_communicates(a, b, fake_mesh((2, 2))) == replicated


def test_expert_parallelism_is_aligned_but_needs_local_map():
    a, b = Operand((96, 2048), (R,)), Operand((64, 2048, 2816), (0,), transposed=True)
    verdict = check_sharding(a, b, "bfloat16", (8,))
    assert verdict.fault is None
    assert "local_map" in verdict.replicated


@pytest.mark.parametrize(("dtype", "fault"), [("bfloat16", True), ("float32", False)])
def test_the_rule_counts_bytes(dtype, fault):
    a, b = Operand((96, 1408), (1,)), Operand((64, 1408, 2048), (1,), transposed=True)
    verdict = check_sharding(a, b, dtype, (32,))
    assert bool(verdict.fault) == bool(verdict.replicated) == fault


@pytest.mark.parametrize(
    ("a", "mesh", "cause"),
    [
        (Operand((8,), (R,)), (2,), "1 dimensions"),
        (Operand((8, 8), (2,)), (2,), "placement 2"),
        (Operand((8, 8), (R, R)), (2,), "placement for each"),
        (Operand((8, 16), (R,)), (2,), "same K"),
        (Operand((0, 8), (R,)), (2,), "size of a is 0"),
        (Operand((8, 8), (R,)), (0,), "mesh size is 0"),
    ],
)
def test_bad_input(a, mesh, cause):
    with pytest.raises(InputError, match=cause):
        check_sharding(a, Operand((4, 8, 8), (R,)), "bfloat16", mesh)


def test_plan_refuses_a_shard_that_cannot_run():
    assert plan("dsv2-lite", PlanOptions(tp=16, ep=4))
    assert plan("dsv2-lite", PlanOptions(tp=32, dtype="float32"))
    with pytest.raises(InputError, match=r"--tp 32 .* width of 44, .* stride of 88 bytes"):
        plan("dsv2-lite", PlanOptions(tp=32, ep=4))


def test_the_check_needs_no_torch():
    code = "import sys, gemmtune.workloads.sharding; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
