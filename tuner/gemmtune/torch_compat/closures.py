"""Taking a function apart while Dynamo traces. Torch 2.11 cannot trace `__closure__`."""

import threading
from types import CodeType, FunctionType
from typing import Any

import torch

_last = threading.local()


def open_function(function: Any) -> Any:
    """The function's defaults and the contents of its cells, or `None` if they cannot be had."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        defaults: list[Any] = []
        cells: list[Any] = []
        found: list[Any] = []
        comptime(_open)
        return (defaults, cells) if found else None
    if not isinstance(function, FunctionType) or function.__kwdefaults__:
        return None
    _last.opened = function.__code__, function.__globals__
    return function.__defaults__ or (), [cell.cell_contents for cell in function.__closure__ or ()]


def opened() -> tuple[CodeType, dict[str, Any]]:
    """The code and the globals of the function that was last opened."""
    return vars(_last).pop("opened")  # type: ignore[no-any-return]


def _open(context: Any) -> None:
    """Fill the lists of the `open_function` that Dynamo is tracing."""
    from torch._dynamo.variables.functions import NestedUserFunctionVariable, UserFunctionVariable

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = tracer.symbolic_locals
    function = local["function"].realize()
    if type(function) is NestedUserFunctionVariable and not function.kwdefaults:
        cells, defaults = (getattr(v, "items", ()) for v in (function.closure, function.defaults))
        local["cells"].items.extend(tracer.output.side_effects.load_cell(cell) for cell in cells)
        local["defaults"].items.extend(defaults)
        _last.opened = function.get_code(), function.f_globals
    elif type(function) is UserFunctionVariable:
        # It was made outside the graph, whose guards would not cover what it closes over.
        real = function.fn
        if real.__closure__ or real.__defaults__ or real.__kwdefaults__:
            return
        _last.opened = real.__code__, real.__globals__
    else:
        return
    local["found"].items.append(function)
