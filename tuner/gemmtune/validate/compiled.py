"""A function under `torch.compile`, with the graphs that Dynamo has made of it."""

from collections.abc import Callable
from typing import Any

import torch

from gemmtune.torch_compat.distributed import compiler_backend


class CompiledFunction:
    """A function compiled as one graph. A graph break raises, and each compile adds to `graphs`."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        if backend == "gemmtune":
            import gemmtune.compile.backend  # noqa: F401  # a source tree has no entry point

        self.graphs: list[torch.fx.GraphModule] = []

        def record(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self.graphs.append(graph)
            return compiler_backend(backend)(graph, inputs)

        self._function = torch.compile(function, backend=record, fullgraph=True, dynamic=False)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)
