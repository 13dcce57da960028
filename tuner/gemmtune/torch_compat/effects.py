"""Seeing what a function does to Python objects, and its ops, while Dynamo traces it."""

import itertools
import threading
from typing import Any

from gemmtune.torch_compat import constant_under_dynamo

INSTANCE = "<instance>"

_last = threading.local()

# An object's identity, what is changed in it, and the identity or length that it was changed to.
Change = tuple[int, str, int]
# The name of the graph's last node, and the changes so far.
Snapshot = tuple[str, tuple[Change, ...]]
# The names of what was changed, and each op's name with whether it has `out` or `inplace`.
Effects = tuple[tuple[str, ...], tuple[tuple[str, bool], ...]]


def snapshot(function: Any, kind: type) -> Snapshot:
    """Under Dynamo, note the graph's end and the changes to objects that `function` can reach.

    Each instance of `kind` among those objects counts as a change named `INSTANCE`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_survey)
    return _surveyed()


def effects_since(before: Snapshot, function: Any, kind: type) -> Effects:
    """Under Dynamo, what has been done since a `snapshot` of the same function and kind."""
    from torch._dynamo.comptime import comptime

    comptime(_survey)
    return _surveyed_since(before)


@constant_under_dynamo
def _surveyed() -> Snapshot:
    graph, changes = vars(_last).pop("survey")
    return next((node.name for node in reversed(graph.nodes)), ""), tuple(changes)


@constant_under_dynamo
def _surveyed_since(before: Snapshot) -> Effects:
    (graph, changes), (mark, earlier) = vars(_last).pop("survey"), before
    ops = []
    for node in itertools.takewhile(lambda node: node.name != mark, reversed(graph.nodes)):
        if node.op in ("call_function", "call_method"):
            name = getattr(node.target, "__name__", str(node.target))
            if getattr(node.target, "__module__", None) == "_operator":
                name = f"__{name.strip('_')}__"
            writes = node.kwargs.get("out") is not None or bool(node.kwargs.get("inplace"))
            ops.append((name, writes))
    return tuple(name for _, name, _ in set(changes) - set(earlier)), tuple(ops)


def _survey(context: Any) -> None:
    """Collect the graph and the changes, for the `function` and `kind` of the traced frame."""
    from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    effects, kind = tracer.output.side_effects, tracer.symbolic_locals["kind"].as_python_constant()
    changes = [(0, "random", len(tracer.output.random_calls))]
    visited: dict[int, Any] = {}

    def visit(variable: Any) -> None:
        if not variable.is_realized():
            return
        attributes = effects.store_attr_mutations.get(variable, {})
        changes.extend((id(variable), name, id(value)) for name, value in attributes.items())
        fields = vars(variable)
        if type(fields.get("value")) is kind:
            changes.append((id(variable), INSTANCE, 0))
        elif isinstance(items := fields.get("items"), list | dict) and effects.is_modified(
            variable
        ):
            held = items.values() if isinstance(items, dict) else items
            changes.append((id(variable), "items", hash(tuple(map(id, held)))))
        VariableTracker.visit(visit, attributes, visited)

    outer = [
        variable
        for variable in effects.id_to_variable.values()
        if not isinstance(variable.mutation_type, AttributeMutationNew)
        and effects.is_modified(variable)
    ]
    VariableTracker.visit(visit, [tracer.symbolic_locals["function"], outer], visited)
    _last.survey = context.graph(), changes
