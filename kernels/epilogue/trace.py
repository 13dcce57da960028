"""From a user's function to an epilogue graph and its run-time arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, UnsupportedError, first_line
from gemmtune.core.keys import canonical_json
from gemmtune.kernels.epilogue.derivative import derive, with_product
from gemmtune.kernels.epilogue.lower import (
    CHANGES_A_TENSOR,
    Captured,
    Context,
    Step,
    lower,
    writes_first_argument,
)
from gemmtune.kernels.epilogue.tape import Proxy, StopRecordingError, Tape
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import (
    any_autocast,
    constant_under_dynamo,
    dynamo_mark,
    dynamo_ops_since,
    pop_function_mode,
    push_function_mode,
    version_of,
)

MAX_TAPES = 4096

# The graph as JSON, which is "" for the identity; the captured tensors; the numbers; the type that
# holds the outputs, or `None` for a lone one; and why it cannot be fused, or "" if it can.
Trace = tuple[str, list[Tensor], list[float], type | None, str]

_SEEN_CLEAN: set[Any] = set()


class _RefuseChanges(TorchFunctionMode):
    """Sees the ops that involve no proxy, and stops an in-place one before it happens."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and type(args[0]) is Proxy:
            return Proxy.__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if writes_first_argument(name) or kwargs.get("out") is not None or kwargs.get("inplace"):
            raise InputError(CHANGES_A_TENSOR.format(name))
        return func(*args, **kwargs)


_REFUSE_CHANGES = _RefuseChanges()


def trace(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    compiling: bool = False,
) -> Trace:
    """Run `function` on a stand-in for a product of this shape, dtype and device.

    The captured tensors' extents are all "full": a site narrows them, from their shapes.
    """
    autocast = any_autocast() and device.type == "cuda" and torch.is_autocast_enabled("cuda")
    context = (dtype, len(shape), torch.get_default_dtype(), autocast)
    tape = Tape(shape, device, context, compiling)
    result, refusal = None, ""
    try:
        result = _run(function, tape)
    except StopRecordingError:
        refusal = "it needs the whole product"
    except InputError:
        raise
    except Exception as error:
        # Either it takes real tensors only, or it is wrong and will say so when run on one.
        refusal = "it cannot be recorded" + ("" if compiling else f" ({first_line(error)})")
    finally:
        tape.open = False

    outputs: tuple[int, ...]
    if type(result) is Proxy and result.tape is tape:
        container, outputs = None, (result.variable,)
    else:
        container, outputs = type(result), _variables(result, tape)
        if not outputs and not refusal:
            refusal = "it returns something that is not computed from the product"
    lowered = _lowered_as_constant if compiling else _lowered
    text, reason = lowered(tuple(tape.steps), outputs, tape.described(), context, tape.training)
    return text, tape.captures, tape.scalars, container, reason or refusal


def _run(function: Callable[..., Any], tape: Tape) -> Any:
    """Captured tensors are read after the function returns, so it must not change them.

    Watching every op is slow, so after a function's first call the version counters take over.
    Tensors made in inference mode have none.
    """
    if torch.compiler.is_dynamo_compiling():
        # Dynamo refuses a mode inside a checkpoint, but its own graph shows what was done.
        mark = dynamo_mark()
        try:
            return function(Proxy(tape, 0))
        finally:
            for name, writes in dynamo_ops_since(mark):
                if writes or writes_first_argument(name):
                    raise InputError(CHANGES_A_TENSOR.format(name))
    code = getattr(function, "__code__", None) or type(function)
    if code not in _SEEN_CLEAN or tape.compiling or torch.is_inference_mode_enabled():
        push_function_mode(_REFUSE_CHANGES)
        try:
            result = function(Proxy(tape, 0))
        finally:
            pop_function_mode()
        if len(_SEEN_CLEAN) < MAX_TAPES:
            _SEEN_CLEAN.add(code)
        return result
    versions: list[tuple[Tensor, int]] = []
    tape.versions = versions
    result = function(Proxy(tape, 0))
    for tensor, version in versions:
        if version_of(tensor) != version:
            raise InputError(CHANGES_A_TENSOR.format("one that it has used"))
    return result


def _variables(result: Any, tape: Tape) -> tuple[int, ...]:
    if type(result) is not tuple and type(result) is not list:
        return ()
    variables = [item.variable for item in result if type(item) is Proxy and item.tape is tape]
    return tuple(variables) if len(variables) == len(result) else ()


@functools.lru_cache(maxsize=MAX_TAPES)
def _lowered(
    steps: tuple[Step, ...],
    outputs: tuple[int, ...],
    captured: tuple[Captured, ...],
    context: Context,
    training: bool,
) -> tuple[str, str]:
    """The graph as JSON, and why there is none."""
    try:
        graph = lower(steps, outputs or (0,), captured, context)
    except UnsupportedError as error:
        return "", str(error)
    dtype = DTYPE_NAMES[context[0]]
    if graph == Epilogue.identity(dtype):
        return "", ""
    if training:
        given = [output.dtype != "bool" for output in graph.outputs]
        wanted = [True, *(capture.dtype != "bool" for capture in graph.captures)]
        try:
            if 0 in derive(graph, dtype, given, wanted, masked=True).reads:
                with_product(graph, dtype)
        except InputError as error:
            return "", f"with its backward pass it is too large: {error}"
    return canonical_json(graph), ""


@constant_under_dynamo
def _lowered_as_constant(
    steps: tuple[Step, ...],
    outputs: tuple[int, ...],
    captured: tuple[Captured, ...],
    context: Context,
    training: bool,
) -> tuple[str, str]:
    return _lowered(steps, outputs, captured, context, training)
