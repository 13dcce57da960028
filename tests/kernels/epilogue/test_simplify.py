import math

import pytest
import torch
import torch.nn.functional as F

from gemmtune.core.epilogue import Epilogue, Node, Output
from gemmtune.kernels.epilogue.evaluate import evaluate
from gemmtune.kernels.epilogue.simplify import shortened
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.runtime.sites import graph_of

VALUES = torch.tensor([[-math.inf, -500, -1, -0.5, 0, 0.5, 1, 7, 500, math.inf, math.nan]])


@pytest.mark.parametrize(
    ("function", "choices"),
    [
        (torch.relu, 0),
        (lambda x: x.clamp(-0.5, 1), 0),
        (lambda x: x.clamp(min=math.nan), 0),
        (F.relu6, 1),
        (lambda x: torch.where(x <= 1, 2 * x, x), 1),
        (lambda x: torch.where(x <= -x, x, torch.maximum(x, -x)), 1),
    ],
)
def test_clamps_become_extremes_and_no_value_changes(function, choices):
    with torch.no_grad():
        text, _, scalars, *_ = trace(function, VALUES.shape, torch.float32, VALUES.device)
    short = shortened(graph_of(text))
    assert [node.op for node in short.nodes].count("where") == choices
    got, want = (evaluate(graph, VALUES, [], scalars) for graph in (short, graph_of(text)))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("bound", "nodes"), [(448.0, 1), (400.0, 3)])
def test_only_a_clamp_that_saturation_repeats_is_dropped(bound, nodes):
    steps = Node("acc"), Node("constant", value=bound), Node("minimum", (0, 1))
    graph = Epilogue(steps, (Output(2, "float8_e4m3fn"),))
    assert len(shortened(graph).nodes) == nodes
    got, want = (
        evaluate(g, VALUES, [], [])[0].view(torch.uint8) for g in (shortened(graph), graph)
    )
    assert torch.equal(got, want)
