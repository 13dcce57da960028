import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import local_map
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from gemmtune.runtime import winners
from support.graphs import assert_like_eager, compiled, expert_arguments, experts, logged, tensor
from support.products import DEVICE


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group(
        "nccl" if DEVICE != "cpu" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh(torch.device(DEVICE).type, (1,))
    dist.destroy_process_group()


def test_a_local_map_region_is_rewritten_and_keeps_its_symbols(graphs, mesh, monkeypatch):
    told, sharded = [], (Shard(0),)
    monkeypatch.setattr(winners, "expect", lambda site, solved, model: told.append(solved.rows))

    def region(x, count, up, down, offs):
        return experts(x, count, up, down, offs).square().sum(0, keepdim=True)

    mapped = local_map(region, (sharded,), (sharded, None, sharded, sharded, None), None, mesh)

    def layer(x, count, up, down, offs):
        x, up, down = (DTensor.from_local(t, mesh, sharded) for t in (x, up, down))
        return mapped(x, count, up, down, offs).to_local()

    function = compiled(layer)
    for ends in ((8, 8, 24), (0, 40, 96)):
        assert_like_eager(function, layer, *expert_arguments(ends, grad=True))
    assert (len(graphs), len(graphs.ops()), graphs.left(), told) == (2, 6, [], [96] * 6)
    result = graphs[0].graph.output_node().args[0][0]
    assert not free_unbacked_symbols(result.meta["val"])


def test_a_gemm_that_overlaps_with_a_collective_still_does(graphs, mesh, caplog):
    def function(x, w, other):
        pending = collectives.all_reduce(other, "sum", mesh)
        return (x @ w) * collectives.wait_tensor(pending)

    arguments = tensor(24, 16, grad=True), tensor(16, 32), tensor(24, 32)
    compiled(function)(*arguments)
    assert (len(logged(caplog, "no longer overlap")), graphs.fused()) == (1, [])
