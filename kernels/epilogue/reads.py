"""Everything from outside that a Python function can read, found in its bytecode."""

import dis
import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from gemmtune.kernels.epilogue.tape import Proxy

Read = Callable[[FunctionType], Any]

_WRITES = ("STORE_", "DELETE_")
_OPAQUE = ("IMPORT_", "MAKE_", "LOAD_NAME", "LOAD_SUPER", "LOAD_FROM", "LOAD_BUILD", "RETURN_GEN")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_OF_A_PRODUCT = {*dir(Proxy), "values"}


def _cell(index: int) -> Read:
    return lambda function: function.__closure__[index].cell_contents  # type: ignore[index]


def _global(name: str) -> Read:
    def read(function: FunctionType) -> Any:
        names = function.__globals__
        return names[name] if name in names else function.__builtins__[name]

    return read


def _followed(root: Read, attributes: tuple[str, ...]) -> Read:
    if not attributes:
        return root
    follow = operator.attrgetter(".".join(attributes))
    return lambda function: follow(root(function))


def reads_of(code: CodeType) -> tuple[Read, ...] | None:
    """A getter for each free or global name, with the attributes that follow it, as `self.bias`.

    `None` if the code may change something outside itself, or read it in any other way.
    """
    paths: list[list[str]] = []
    following = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op.startswith(_OPAQUE) or (op.startswith(_WRITES) and "FAST" not in op):
            return None
        if op in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([op, name])
            following = True
        elif op in _ATTRIBUTES and following:
            paths[-1].append(name)
        elif op in _ATTRIBUTES and name not in _OF_A_PRODUCT:
            return None
        elif op != "EXTENDED_ARG":
            following = False
    return tuple(
        _followed(
            _global(name) if op == "LOAD_GLOBAL" else _cell(code.co_freevars.index(name)), rest
        )
        for op, name, rest in dict.fromkeys((p[0], p[1], tuple(p[2:])) for p in paths)
    )
