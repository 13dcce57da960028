"""What Dynamo's graph of the layer says about its `local_map` region."""

from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from gemmtune.torch_compat.distributed import is_local_map_op, traced_values, unbacked_symbols


@dataclass(frozen=True)
class GraphFacts:
    """How many unbacked symbols the graph has, and those that are seen outside the region."""

    symbols: int
    leaked: tuple[str, ...]
    has_op: bool


def read_graph(graph: torch.fx.GraphModule) -> GraphFacts:
    """Find a graph's unbacked symbols, and those that leak out of the region.

    A symbol leaks if it is in a DTensor, a result of the graph, or a result of the `local_map` op.
    """
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    results = graph.graph.output_node().all_input_nodes
    symbols: set[str] = set()
    leaked: set[str] = set()
    for node in nodes:
        for value in traced_values(node):
            found = unbacked_symbols(value)
            symbols |= found
            if isinstance(value, DTensor) or node in results or is_local_map_op(node):
                leaked |= found
    return GraphFacts(len(symbols), tuple(sorted(leaked)), any(map(is_local_map_op, nodes)))
