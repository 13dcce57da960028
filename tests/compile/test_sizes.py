"""What the daemon and Inductor are told of rows that no call has shown yet."""

import pytest
import torch
from torch._inductor.virtualized import V

from gemmtune.runtime import reporting, winners
from support.graphs import compiled, logged, tensor
from support.mock_daemon import eventually


@pytest.fixture
def expected(graphs, monkeypatch):
    told = []
    monkeypatch.setattr(winners, "expect", lambda site, solved, model: told.append((site, solved)))
    return told


def run(rows_of, counts, *, grad=False, hints=(8, 8)):
    def function(counts, first, second, w):
        sizes = counts.tolist()
        for size in sizes:
            torch._check(size >= 0)
        rows = rows_of(sizes, first.shape[0], second.shape[0])
        # Inductor drops an input that only an assert reads, and then cannot name its size.
        return (w.new_ones(rows, 16) @ w).sum(0) + (first.sum() + second.sum())

    first, second = map(tensor, hints)
    for backed in (first, second):
        torch._dynamo.mark_dynamic(backed, 0)
    # On a GPU, Inductor pads a known row count if that happens to time faster.
    ours = compiled(function, options={"shape_padding": False})
    out = ours(torch.tensor(counts), first, second, tensor(16, 16, grad=grad))
    if grad:
        out.backward(torch.ones_like(out))


def checked(rows, *conditions):
    for condition in conditions:
        torch._check(condition)
    return rows


CASES = {
    "backed sum": (lambda u, s, t: checked(u[0], s + t == u[0]), [16], 16),
    "chain": (
        lambda u, s, t: checked(u[2], u[0] == s + t, u[1] == u[0], u[1] + u[2] == s + t + 500),
        [16, 16, 500],
        500,
    ),
    "sum of many": (lambda u, s, t: checked(sum(u), sum(u) == 6 * s), [3] * 16, 48),
    "capped sum": (lambda u, s, t: checked(sum(u), sum(u) <= 300), [1, 2], 300),
    "multiple": (lambda u, s, t: checked(u[0], u[0] % 16 == 0, u[0] <= 500), [32], 496),
    "padded": (lambda u, s, t: checked((u[0] + 127) // 128 * 128, u[0] <= 200), [1], 256),
    "free": (lambda u, s, t: sum(u), [1] * 8, 4096),
    "unreadable assert": (
        lambda u, s, t: checked(u[0], u[0] * u[1] <= 9999, u[0] <= 70),
        [2, 2],
        70,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rows_satisfy_the_programs_asserts(expected, daemon, name):
    rows_of, counts, rows = CASES[name]
    run(rows_of, counts)
    # Where torch has itself replaced the symbols with backed ones, the lookup has the rows.
    told = [solved.rows for _, solved in expected] or [daemon.requests[0].queries[0].rows]
    assert told == [rows]


def test_backward_sites_get_the_forward_graphs_constraints(expected):
    run(CASES["capped sum"][0], [1, 2], grad=True)
    assert [(site.row_axis, solved.rows) for site, solved in expected] == [("m", 300), ("k", 300)]
    assert all("u0 + u1 <= 300" in solved.constraints for _, solved in expected)


def test_asserts_that_clash_are_named_and_the_graph_still_compiles(expected, graphs, caplog):
    with pytest.raises(RuntimeError, match="u0"):  # the program's own assert, as it runs
        run(
            lambda u, s, t: checked(sum(u), u[0] > u[1] + 5, u[1] > u[2] + 5, u[2] > u[0] + 5),
            [1, 2, 3],
        )
    (warning,) = logged(caplog, "clash")
    assert warning.count(" + 5") == 3
    assert (expected, len(graphs.ops())) == ([], 1)


def test_a_size_that_no_call_confirms_reaches_the_daemon(graphs, daemon, monkeypatch):
    monkeypatch.setattr(reporting, "PATIENCE_S", 0)
    run(CASES["capped sum"][0], [0, 0])
    eventually(lambda: daemon.observations)
    assert [(seen.samples, seen.solved.rows) for seen in daemon.observations] == [((), 300)]


def test_inductor_sizes_its_own_kernels_from_one_value_for_each_symbol(monkeypatch):
    class Stop(BaseException):
        pass

    def look(nodes):
        layout = max(
            (
                b.get_layout()
                for n in nodes
                for b in n.get_outputs()
                for b in [b.node]
                if b.has_tensor_output()
            ),
            key=lambda it: len(it.size),
        )
        seen.extend(map(V.graph.sizevars.optimization_hint, [*layout.size, *layout.stride]))
        raise Stop

    def function(counts, w):
        first, second = counts.tolist()
        rows = checked(first + second, first >= 0, second >= 0, first + second <= 300)
        return (w.new_ones(rows, 16) @ w).atan().expand(64, -1, -1).contiguous()

    seen = []
    with pytest.raises(Stop):
        compiled(function, options={"_pre_fusion_custom_pass": look})(
            torch.tensor([1, 2]), tensor(16, 128)
        )
    assert seen == [64, 300, 128, 300 * 128, 128, 1]


def test_rows_read_from_scalar_inputs_are_those_of_the_first_call(expected, monkeypatch):
    def function(x, w, first, second):
        a, b = first.item(), second.item()
        rows = checked(a + b, a >= 0, b >= 0, a % 16 == 0, a + b == x.shape[0])
        return x.new_ones(rows, 16) @ w

    announced = []
    monkeypatch.setattr(winners, "announce", lambda sites, model: announced.extend(sites))
    compiled(function)(tensor(600, 16), tensor(16, 16), torch.tensor(96), torch.tensor(504))
    assert ([rows for _, rows, _ in announced], expected) == ([600], [])
