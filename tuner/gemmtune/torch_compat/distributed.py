"""The private torch names that validation uses."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.experimental import _context_parallel as context_parallel
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

HeadTailBalancer = context_parallel._HeadTailLoadBalancer
PerDocumentBalancer = context_parallel._PerDocumentHeadTailLoadBalancer
RoundRobinBalancer = context_parallel._PTRRLoadBalancer
context_parallel_shard = context_parallel._context_parallel_shard
gather_keys_and_values = context_parallel.flex_cp_allgather
runtime_check = torch._check

# What the first `torch.compile` of a process imports.
COMPILER_MODULES = ("torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx")


class LoadBalancer(context_parallel._LoadBalancer):
    """torch's load balancer, in terms of one permutation."""

    def order(self) -> Tensor:
        """Each token's position in the sequence after rearranging, as [batch or 1, tokens]."""
        raise NotImplementedError

    def _generate_indices(self, restore: bool = False) -> Tensor:
        return self.order().argsort(dim=1) if restore else self.order()


def balancer_indices(balancer: Any, restore: bool = False) -> Tensor:
    """The indices that rearrange a sequence or, with `restore`, put it back."""
    return balancer._generate_indices(restore=restore)


def all_to_all(
    rows: Tensor, received: Sequence[int] | None, sent: Sequence[int] | None, group: Any
) -> Tensor:
    """A differentiable all-to-all that can be traced. No split sizes means equal ones."""
    return functional.wait_tensor(functional.all_to_all_single(rows, received, sent, group))  # type: ignore[arg-type]


@functools.cache
def use_plain_collectives(dispatch_key: str) -> torch.library.Library:
    """Route the functional all-gather and reduce-scatter of the world group through plain ones.

    With gloo and CUDA tensors, the functional all-gather segfaults. The cache keeps the library,
    and so its kernels, alive.
    """

    def all_gather(shard: Tensor, size: int, group: Any) -> Tensor:
        whole = shard.new_empty(size * shard.shape[0], *shard.shape[1:])
        dist.all_gather_into_tensor(whole, shard.contiguous())
        return whole

    def reduce_scatter(whole: Tensor, op: str, size: int, group: Any) -> Tensor:
        shard = whole.new_empty(whole.shape[0] // size, *whole.shape[1:])
        dist.reduce_scatter_tensor(shard, whole.contiguous(), getattr(dist.ReduceOp, op.upper()))
        return shard

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather, dispatch_key)
    library.impl("reduce_scatter_tensor", reduce_scatter, dispatch_key)
    return library


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def compiler_backend(name: str) -> Callable[..., Any]:
    """The function behind `torch.compile(backend=name)`."""
    return torch._dynamo.lookup_backend(name)


def flat_pointwise_grids() -> contextlib.AbstractContextManager[None]:
    """A context in which Inductor tiles no pointwise kernel in two dimensions.

    torch 2.11 divides by zero as it works out such a kernel's grid for a rank with no rows.
    """
    from torch._inductor import config

    return config.patch({"triton.max_tiles": 1})


def local_map_as_op() -> contextlib.AbstractContextManager[None] | None:
    """A context in which Dynamo keeps `local_map` as a higher-order op, if this torch has one."""
    from torch._dynamo.variables import higher_order_ops

    variable = getattr(higher_order_ops, "LocalMapWrappedHigherOrderVariable", None)
    return variable.enable() if variable and hasattr(variable, "enable") else None


def is_local_map_op(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "local_map_hop"


def traced_values(node: torch.fx.Node) -> Iterator[Any]:
    """The fake tensors and symbolic sizes that a node of a Dynamo graph stands for."""
    for value in torch.utils._pytree.tree_leaves(node.meta.get("example_value")):
        if isinstance(value, Tensor | torch.SymInt):
            yield value


def unbacked_symbols(value: Tensor | torch.SymInt) -> set[str]:
    return {str(symbol) for symbol in free_unbacked_symbols(value)}
