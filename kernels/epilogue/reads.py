"""Everything from outside that a Python function can read, found in its bytecode."""

import builtins
import dis
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from gemmtune.kernels.epilogue.tape import Proxy

Reader = Callable[[FunctionType], tuple[Any, ...]]

_WRITES = ("STORE_", "DELETE_")
_OPAQUE = ("IMPORT_", "MAKE_", "LOAD_NAME", "LOAD_SUPER", "LOAD_FROM", "LOAD_BUILD", "RETURN_GEN")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_OF_A_PRODUCT = {*dir(Proxy), "values"}


def reader_of(code: CodeType) -> Reader | None:
    """Gives a function's defaults, then each outer name with the attributes that follow it.

    `None` if the code may change something outside itself, or read it in any other way.
    """
    paths: list[list[str]] = []
    following = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        following &= not instruction.is_jump_target  # as in `(a if c else b).name`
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
    if not all(name.isidentifier() for path in paths for name in path[1:]):
        return None
    reads = [".".join([_root(code, op, name), *rest]) for op, name, *rest in paths]
    # One expression, since a call for each name would double the time.
    return eval(f"lambda f: (*(f.__defaults__ or ()), {', '.join(dict.fromkeys(reads))})", {})


def hides_attributes(value: Any) -> bool:
    """Whether a local that holds this may be read, as in `t.mean`, with no reader knowing."""
    return not _OF_A_PRODUCT.isdisjoint(vars(value))


def _root(code: CodeType, op: str, name: str) -> str:
    if op == "LOAD_DEREF":
        return f"f.__closure__[{code.co_freevars.index(name)}].cell_contents"
    if hasattr(builtins, name):
        return f"f.__globals__.get({name!r}, f.__builtins__[{name!r}])"
    return f"f.__globals__[{name!r}]"
