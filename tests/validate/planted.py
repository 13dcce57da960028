"""What tests run on ranks: workloads with a fault planted in them."""

import contextlib
import dataclasses
from unittest import mock

import torch
import torch.distributed as dist

from gemmtune.torch_compat.distributed import balancer_indices, use_plain_collectives
from gemmtune.validate.cp import attention, layouts
from gemmtune.validate.cp import run as cp


def cp_cases(rank, cases):
    """Many jobs in one launch, since starting ranks takes longer than running one."""
    results = {}
    for name, job in cases.items():
        torch.compiler.reset()
        with CP_FAULTS.get(name, contextlib.nullcontext)():
            results[name] = cp.run(rank, job)
    return results


@contextlib.contextmanager
def _plain_collectives():
    """What ranks that share a GPU use. It cannot be undone, so this case comes last."""
    use_plain_collectives("CPU")
    with mock.patch.object(dist, "reduce_scatter_tensor", wraps=dist.reduce_scatter_tensor) as used:
        yield
    assert used.called


def _restore_that_rearranges():
    return mock.patch.object(cp, "balancer_indices", lambda it, restore: balancer_indices(it))


def _mask_that_ignores_the_balancer():
    real = cp._sharded_mask

    def unbalanced(rank, docs, balancer):
        return real(rank, docs, layouts.make_balancer("none", docs, rank.world, rank.device))

    return mock.patch.object(cp, "_sharded_mask", unbalanced)


def _lost_key_gradient():
    real = attention.gather_keys_and_values

    def gather(k, v, dim, group):
        return real(k.detach() + 0 * k, v, dim, group)

    return mock.patch.object(attention, "gather_keys_and_values", gather)


CP_FAULTS = {
    "bad restore": _restore_that_rearranges,
    "bad mask": _mask_that_ignores_the_balancer,
    "bad gradient": _lost_key_gradient,
    "plain collectives": _plain_collectives,
}


def moe_faults(rank, job):
    from gemmtune.validate.moe import run

    results = {}
    for name, plant in MOE_FAULTS.items():
        steps = 2 if name == "sloppy" else 1
        with plant(rank):  # no fault depends on what follows Dynamo, which doubles the time
            results[name] = run.run(rank, dataclasses.replace(job, steps=steps, backend="eager"))
    return results


@contextlib.contextmanager
def _loading(change):
    """Pass each launcher that the runtime loads for a site with winners through `change`."""
    from gemmtune.runtime import winners

    real = winners.load_kernels

    def load_kernels(site, device, family, winners, *rest):
        return change(lambda kept: real(site, device, family, kept, *rest), winners)

    with mock.patch.object(winners, "load_kernels", load_kernels):
        yield


def _wrong_winner(rank):
    """Off by 3% in one group: too little for the layer's own tolerance."""

    def spoiled(launch):
        def run(operands, allocate):
            outs = launch(operands, allocate)
            outs[0][operands.offs[0] : operands.offs[1]] *= 1.03
            return outs

        return run

    def change(load, winners):
        menu = load(winners)
        menu.launches.update({it: spoiled(menu.launches[it]) for it in winners.values()})
        return menu

    return _loading(change)


def _dropped_token(rank):
    from gemmtune.validate.moe import layer

    real, lost = layer.combine, 5 * 2 + 1 if rank.index == 1 else -1

    def combine(rows, gates):
        return real(rows * (torch.arange(len(rows), device=rows.device) != lost)[:, None], gates)

    return mock.patch.object(layer, "combine", combine)


def _wrong_gradient(rank):
    """Rank 1's third expert gets twice its weight gradients. Its outputs stay as they are."""
    from gemmtune.validate.moe import layer

    real, victim = layer._right, 2 if rank.index == 1 else -1

    def right(weight):
        if weight.dim() == 3:
            chosen = torch.arange(len(weight), device=weight.device) == victim
            weight = weight + chosen[:, None, None] * (weight - weight.detach())
        return real(weight)

    return mock.patch.object(layer, "_right", right)


@contextlib.contextmanager
def _sloppy(rank):
    """It ignores winners and its routing bias, drops its size check and compiles for each call."""
    from gemmtune.validate.compiled import CompiledFunction
    from gemmtune.validate.moe import layer

    region, call = layer._region, CompiledFunction.__call__

    def careless(top_k, gated, stored, mesh, x, router, bias, capacity, *weights):
        return region(top_k, gated, stored, mesh, x, router, -bias, capacity + (1 << 30), *weights)

    def forgetful(self, *args):
        if len(self.graphs) == 1:
            torch.compiler.reset()
        return call(self, *args)

    with (
        _loading(lambda load, winners: load({})),
        mock.patch.object(layer, "_region", careless),
        mock.patch.object(CompiledFunction, "__call__", forgetful),
    ):
        yield


MOE_FAULTS = {
    "wrong winner": _wrong_winner,
    "dropped token": _dropped_token,
    "wrong gradient": _wrong_gradient,
    "sloppy": _sloppy,
}
