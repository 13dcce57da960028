"""Skips the recording of an epilogue when nothing that it can read has changed.

Recording costs more host time than the rest of a call. A function's trace depends only on its code
and on what it reads, provided that those are numbers, plain functions and tensors that it hands to
ops untouched or as views. Any other function is recorded on every call.
"""

import builtins
import dis
import math
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.epilogue import functions
from gemmtune.kernels.epilogue.randomness import Draws
from gemmtune.kernels.epilogue.tape import Proxy, first_proxy
from gemmtune.kernels.epilogue.trace import MAX_TAPES, Trace, Watch, trace
from gemmtune.torch_compat import any_autocast

# Where a captured tensor comes from: one that the function reads, through some views.

VIEW_METHODS = {"view", "reshape", "unsqueeze"}
_VIEWS = {Tensor.__getitem__, *(getattr(Tensor, name) for name in VIEW_METHODS)}

View = tuple[Callable[..., Tensor], tuple[Any, ...]]  # an op, and its arguments after the tensor
Source = tuple[int, tuple[View, ...]]  # a place among the tensors read


def is_fixed_view(op: Any, arguments: Sequence[Any]) -> bool:
    """Whether the op, given these after the tensor, depends on no tensor's values."""
    return op in _VIEWS and all(map(_is_fixed, arguments))


def _is_fixed(argument: Any) -> bool:
    if type(argument) is slice:
        argument = argument.start, argument.stop, argument.step
    if type(argument) in (tuple, torch.Size):
        return all(map(_is_fixed, argument))
    return argument is None or argument is Ellipsis or type(argument) is int


def captures_from(tensors: Sequence[Tensor], sources: Sequence[Source]) -> list[Tensor]:
    captures = []
    for place, views in sources:
        tensor = tensors[place]
        for op, arguments in views:
            tensor = op(tensor, *arguments)
        captures.append(tensor)
    return captures


# Everything from outside that a Python function can read, found in its bytecode.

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


MAX_DEPTH = 4  # of functions that call one another

Reads = tuple[list[Any], list[Tensor]]
Known = tuple[str, list[Source], list[float], Any]  # the graph, captures, numbers and packing

_TENSORS = (Tensor, torch.nn.Parameter)
_CONSTANTS = {bool, int, str, type(None), torch.dtype, torch.device}
_PURE = {
    *(functions.mx_scale, functions.nvfp4_scale, functions.pack_fp4, functions.to_blocked),
    *(abs, min, max, len, int, float, range, tuple, functions.traced, functions.per_group),
    *(value for value in vars(math).values() if callable(value)),
}
# Python functions that are ops, and are not looked into.
_LEAVES = {
    id(value): value
    for value in (*_PURE, *vars(torch.nn.functional).values())
    if type(value) is FunctionType
}
# What a key holds of a tensor.
_DESCRIPTIONS = {Tensor.dim, Tensor.size} | {
    getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "device", "is_cpu")
}

# By the identity of a code object, which is kept alive: hashing one is slow.
_reads: dict[int, tuple[CodeType, Reader | None]] = {}
_traces: dict[tuple[Any, ...], Known] = {}
# Another thread may change a value and restore it during a recording, so two must agree.
_unconfirmed: dict[tuple[Any, ...], Known] = {}


class _Watch(Watch):
    """Notes the torch functions applied to the product, and any work on tensors without it."""

    def __init__(self, tensors: list[Tensor], draws: Draws) -> None:
        super().__init__(draws)
        self.applied: set[Any] = set()
        self.meddled = False
        # By the identities of the tensors and of their views.
        self.sources: dict[int, Source] = {id(t): (place, ()) for place, t in enumerate(tensors)}
        self._views: list[Tensor] = []  # kept alive, so that no identity is used again

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if first_proxy([*args, *(kwargs or {}).values()]) is not None:
            self.applied.add(func)
        elif not kwargs and is_fixed_view(func, args[1:]) and id(args[0]) in self.sources:
            return self._viewed(func, args[0], args[1:])
        elif func not in _DESCRIPTIONS:
            self.meddled = True
        return super().__torch_function__(func, types, args, kwargs)

    def _viewed(self, op: Any, tensor: Tensor, arguments: tuple[Any, ...]) -> Any:
        try:
            view = op(tensor, *arguments)
        except RuntimeError:  # for its strides, which no key holds
            self.meddled = True
            raise
        place, views = self.sources[id(tensor)]
        self.sources.setdefault(id(view), (place, (*views, (op, arguments))))
        self._views.append(view)
        return view


def _describe(function: Any, key: list[Any], tensors: list[Tensor], depth: int) -> bool:
    """Adds what the function reads to the lists. False if a key cannot stand for that."""
    code = id(function.__code__)
    if code not in _reads:
        if len(_reads) >= MAX_TAPES:
            return False
        _reads[code] = function.__code__, reader_of(function.__code__)
    reader = _reads[code][1]
    if reader is None or function.__kwdefaults__ or depth > MAX_DEPTH:
        return False
    key.append(code)
    for value in reader(function):
        kind = type(value)
        if kind is BuiltinFunctionType and type(value.__self__) in _TENSORS:
            if value.__name__ not in VIEW_METHODS:
                return False
            key.append((Tensor, value.__name__))
            value, kind = value.__self__, Tensor
        if kind in _TENSORS:
            for place, known in enumerate(tensors):
                if known is value:
                    key.append((Tensor, place))
                    break
            else:
                key.append((Tensor, len(tensors)))
                tensors.append(value)
        elif kind is BuiltinFunctionType or kind is type or id(value) in _LEAVES:
            key.append(value)
        elif kind is float:
            key.append(value.hex())  # which tells 0.0 from -0.0
        elif kind in _CONSTANTS:
            key.append((kind, value))
        elif kind is FunctionType:
            if hides_attributes(value) or not _describe(value, key, tensors, depth + 1):
                return False
        else:
            return False
    return True


def reads_of(function: Any, offs: Tensor | None) -> Reads | None:
    """All that a trace depends on but tensors' metadata, and the tensors that it reads."""
    if type(function) is not FunctionType:
        return None
    autocast = any_autocast() and (
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
    )
    key: list[Any] = [autocast, torch.is_grad_enabled(), torch.get_default_dtype()]
    tensors: list[Tensor] = []
    try:
        if not _describe(function, key, tensors, 0):
            return None
    except Exception:  # in a branch that is not taken, a name need not exist
        return None
    for place, tensor in enumerate(tensors):
        if tensor is offs:  # `per_group` tells the call's own offsets from any others
            key.append(("offs", place))
    return key, tensors


def _key_of(reads: Reads | None, call: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if reads is None:
        return None
    try:
        return call, *reads[0], *[(t.shape, t.dtype, t.device) for t in reads[1]]
    except RuntimeError:  # a nested tensor has no shape
        return None


def known_trace(
    reads: Reads,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offs: Tensor | None,
) -> Known | None:
    """What was recorded for exactly these reads, whatever the function would read by now."""
    key = _key_of(reads, (shape, dtype, device, offs is None))
    return None if key is None else _traces.get(key)


def recalled_trace(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offs: Tensor | None,
    draws: Draws | None = None,
) -> Trace:
    """`trace`, for an eager call on plain tensors."""
    reads, call = reads_of(function, offs), (shape, dtype, device, offs is None)
    if reads is None or (key := _key_of(reads, call)) is None:
        return trace(function, shape, dtype, device, offs=offs, draws=draws)
    tensors = reads[1]
    known = _traces.get(key)
    if known is not None:
        text, sources, scalars, packing = known
        try:
            return text, captures_from(tensors, sources), scalars, packing, ""
        except RuntimeError:  # these strides do not allow a view
            return trace(function, shape, dtype, device, offs=offs, draws=draws)

    watch = _Watch(tensors, draws or Draws())
    found = text, captures, scalars, packing, refusal = trace(
        function, shape, dtype, device, offs=offs, draws=watch.draws, watch=watch
    )
    if len(_traces) + len(_unconfirmed) >= MAX_TAPES:
        _traces.clear()
        _unconfirmed.clear()
    if (
        not (refusal or watch.meddled or any(map(hides_attributes, tensors)))
        and all(id(capture) in watch.sources for capture in captures)
        and all(part in _PURE or part in watch.applied for part in key if callable(part))
        and key == _key_of(reads_of(function, offs), call)
    ):
        known = text, [watch.sources[id(capture)] for capture in captures], scalars, packing
        # `repr` tells 0.0 from -0.0, and finds NaN equal to itself.
        if repr(_unconfirmed.pop(key, None)) == repr(known):
            _traces[key] = known
        else:
            _unconfirmed[key] = known
    else:
        _reads[id(function.__code__)] = function.__code__, None
    return found
