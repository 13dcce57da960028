"""Everything outside itself that an epilogue function can read, found from its bytecode.

A function's trace depends only on its code and on these values, provided that they are numbers,
plain functions and tensors. `reads_of` turns them into a key, or gives up.
"""

import builtins
import dis
import functools
import inspect
import math
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.epilogue import functions
from gemmtune.kernels.epilogue.tape import Proxy
from gemmtune.torch_compat import any_autocast

MAX_FUNCTIONS = 4096
MAX_DEPTH = 4  # of functions that call one another
VIEW_METHODS = {"view", "reshape", "unsqueeze"}

Reader = Callable[[Any], tuple[Any, ...]]  # from a function or method to the values that it reads
Reads = tuple[list[Any], list[Tensor]]  # a key for all but the tensors, and the tensors

_WRITES = ("STORE_", "DELETE_")
_OPAQUE = ("IMPORT_", "MAKE_", "LOAD_NAME", "LOAD_SUPER", "LOAD_FROM", "LOAD_BUILD", "RETURN_GEN")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PROXY_ATTRIBUTES = {*dir(Proxy), "values"}

_FUNCTIONS = (FunctionType, MethodType)
_TENSORS = (Tensor, torch.nn.Parameter)
_NEW_TENSOR = "tensor"  # in a key; a string that is read comes with its type
_CONSTANTS = {bool, int, str, type(None), torch.dtype, torch.device}
PURE = {
    *(functions.mx_scale, functions.nvfp4_scale, functions.pack_fp4, functions.to_blocked),
    *(abs, min, max, len, int, float, range, tuple, functions.traced, functions.per_group),
    *(value for value in vars(math).values() if callable(value)),
}
# Python functions that are ops, and are not looked into.
_LEAVES = {
    id(value): value
    for value in (*PURE, *vars(torch.nn.functional).values())
    if type(value) is FunctionType
}

# By the id of the code, which is kept alive and is slow to hash, and whether it is bound.
_readers: dict[tuple[int, bool], tuple[CodeType, Reader | None]] = {}


def reads_of(function: Any) -> Reads | None:
    """What the function would read if it ran now, or `None` if no key can stand for that."""
    if type(function) not in _FUNCTIONS:
        return None
    autocast = any_autocast() and (
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
    )
    key: list[Any] = [autocast, torch.is_grad_enabled(), torch.get_default_dtype()]
    tensors: list[Tensor] = []
    try:
        return (key, tensors) if _describe(function, key, tensors, 0) else None
    except Exception:  # in a branch that is not taken, a name need not exist
        return None


def give_up_on(function: Any) -> None:
    """Make `reads_of` return `None` for this function's code from now on."""
    _readers[id(function.__code__), type(function) is MethodType] = function.__code__, None


def hides_attributes(value: Any) -> bool:
    """Whether a local that holds `value` could be read, as in `t.mean`, unseen by any reader."""
    return not _PROXY_ATTRIBUTES.isdisjoint(vars(value))


def _describe(function: Any, key: list[Any], tensors: list[Tensor], depth: int) -> bool:
    """Append what the function reads to the lists. Return whether the key covers all of it."""
    code, bound = function.__code__, type(function) is MethodType
    if bound and type(function.__func__) is not FunctionType:
        return False
    if (known := _readers.get(name := (id(code), bound))) is None:
        if len(_readers) >= MAX_FUNCTIONS:
            return False
        known = _readers[name] = code, _reader_of(code, bound)
    _, reader = known
    if reader is None or function.__kwdefaults__ or depth > MAX_DEPTH:
        return False
    key += name
    for value in reader(function):
        kind = type(value)
        if kind is BuiltinFunctionType and type(value.__self__) in _TENSORS:
            if value.__name__ not in VIEW_METHODS:
                return False
            key.append((Tensor, value.__name__))
            value, kind = value.__self__, Tensor
        if kind in _TENSORS:
            for place, tensor in enumerate(tensors):
                if tensor is value:
                    key.append((Tensor, place))
                    break
            else:
                key.append(_NEW_TENSOR)
                tensors.append(value)
        elif kind is BuiltinFunctionType or kind is type or id(value) in _LEAVES:
            key.append(value)
        elif kind is float:
            key.append(value.hex())  # which tells 0.0 from -0.0
        elif kind in _CONSTANTS:
            key.append((kind, value))
        elif kind in _FUNCTIONS:
            if hides_attributes(value) or not _describe(value, key, tensors, depth + 1):
                return False
        else:
            return False
    return True


def _reader_of(code: CodeType, bound: bool) -> Reader | None:
    """Compile a reader of a function's defaults and outer names, with their attributes.

    A bound method's `self` counts as an outer name. Return `None` if the code may change something
    outside itself, or read it in any other way.
    """
    if bound and not code.co_argcount:
        return None
    owner = code.co_varnames[0] if bound else None
    paths: list[list[str]] = []
    following = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        following &= not instruction.is_jump_target  # as in `(a if c else b).name`
        if op.startswith(_OPAQUE) or (op.startswith(_WRITES) and "FAST" not in op):
            return None
        # From Python 3.13, one instruction may store or load a local and then load another.
        *earlier, last = name if "FAST" in op and type(name) is tuple else (name,)
        if "FAST" in op and (owner in earlier or owner == last):
            if owner in earlier or "LOAD_FAST" not in op or "CLEAR" in op:
                return None
            paths.append(["f.__self__"])
            following = True
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([_root(code, op, name)])
            following = True
        elif op in _ATTRIBUTES and following:
            paths[-1].append(name)
        elif op in _ATTRIBUTES and name not in _PROXY_ATTRIBUTES:
            return None
        elif op != "EXTENDED_ARG":
            following = False
    reads = dict.fromkeys(
        functools.reduce(lambda owner, name: f"get({owner}, {name!r})", path) for path in paths
    )
    # One expression, since a call for each name would double the time.
    return eval(f"lambda f: (*(f.__defaults__ or ()), {', '.join(reads)})", {"get": _attribute})


def _attribute(owner: Any, name: str) -> Any:
    """`getattr`, but for a property, which could draw random numbers as a parametrization may."""
    kind: Any = type(owner)
    if _is_computed(kind, name):
        raise AttributeError(name)
    return getattr(owner, name)


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def _is_computed(kind: type, name: str) -> bool:
    """Whether reading this attribute of an instance runs a descriptor's Python code."""
    found = inspect.getattr_static(kind, name, None)
    return isinstance(found, property) or type(getattr(type(found), "__get__", 0)) is FunctionType


def _root(code: CodeType, op: str, name: str) -> str:
    """The expression, in terms of the function `f`, for a closure's cell, a global or a builtin."""
    if op == "LOAD_DEREF":
        return f"f.__closure__[{code.co_freevars.index(name)}].cell_contents"
    if hasattr(builtins, name):
        return f"f.__globals__.get({name!r}, f.__builtins__[{name!r}])"
    return f"f.__globals__[{name!r}]"
