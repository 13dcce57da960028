"""Seeing what a function does to Python objects while Dynamo traces it."""

import threading
from typing import Any

from gemmtune.torch_compat import constant_under_dynamo

INSTANCE = "<instance>"

_last = threading.local()

# An object's identity, what is changed in it, and the identity or length that it was changed to.
Change = tuple[int, str, int]


def dynamo_changes(function: Any, kind: type) -> tuple[Change, ...]:
    """Under Dynamo, the changes seen so far to objects that `function` can reach.

    Each instance of `kind` among those objects is listed too, as a change named `INSTANCE`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_survey)
    return _surveyed()


@constant_under_dynamo
def _surveyed() -> tuple[Change, ...]:
    return tuple(vars(_last).pop("changes"))


def _survey(context: Any) -> None:
    """Collect the changes for the `dynamo_changes` that Dynamo is tracing."""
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
    _last.changes = changes
