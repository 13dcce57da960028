"""From a user's function to an epilogue graph and its run-time arguments."""

import functools
import gc
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, UnsupportedError, first_line
from gemmtune.core.keys import canonical_json
from gemmtune.kernels.epilogue.derivative import derive, is_differentiable, with_product
from gemmtune.kernels.epilogue.effects import Surroundings
from gemmtune.kernels.epilogue.lower import (
    CHANGES_A_TENSOR,
    NUMBER,
    Captured,
    Context,
    Step,
    lower,
    writes_first_argument,
)
from gemmtune.kernels.epilogue.passes import check_passes
from gemmtune.kernels.epilogue.tape import Proxy, StopRecordingError, Tape, sizes_at
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import (
    any_autocast,
    constant_under_dynamo,
    dynamo_mark,
    dynamo_ops_since,
    pop_function_mode,
    push_function_mode,
    require,
    surely,
    version_of,
)

MAX_TAPES = 4096

# The graph as JSON, which is "" for the identity; the captured tensors; the numbers; what `packed`
# needs; and why it cannot be fused, or "" if it can.
Trace = tuple[str, list[Tensor], list[float], Any, str]

_SEEN_CLEAN: set[Any] = set()
_SEEN_STEADY: set[Any] = set()  # they left their Python surroundings as they were
_CYCLIC: set[Any] = set()  # their proxies live until a collection, which is too slow to repeat


class RefuseChanges(TorchFunctionMode):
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


_REFUSE_CHANGES = RefuseChanges()


def trace(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    compiling: bool = False,
    offs: Tensor | None = None,
    watch: RefuseChanges | None = None,
) -> Trace:
    """Run `function` on a stand-in for a product of this shape, dtype and device.

    The captured tensors' extents are all "full": a site narrows them, from their shapes. `offs`
    is given if it splits the rows. `watch` sees every torch function that is called.
    """
    if compiling or _code_of(function) in _SEEN_STEADY:
        return _record(function, shape, dtype, device, compiling, offs, watch)
    # A change that a second run does not repeat, such as filling a cache, does no harm.
    for _ in range(2):
        surroundings = Surroundings(function)
        found = _record(function, shape, dtype, device, compiling, offs, watch)
        if (changed := surroundings.changed()) is None:
            if len(_SEEN_STEADY) < MAX_TAPES:
                _SEEN_STEADY.add(_code_of(function))
            return found
    raise InputError(
        f"the epilogue changes `{changed}` each time that it runs, but it must have no side "
        "effects: change it outside the function"
    )


def _record(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    compiling: bool,
    offs: Tensor | None,
    watch: RefuseChanges | None,
) -> Trace:
    autocast = any_autocast() and device.type == "cuda" and torch.is_autocast_enabled("cuda")
    context = (dtype, len(shape), torch.get_default_dtype(), autocast, 0)
    tape = Tape(shape, device, context, compiling, offs)
    result, refusal = None, ""
    holders = 0 if compiling else sys.getrefcount(tape)
    try:
        result = _run(function, tape, watch)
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
    del result
    # Each proxy holds the tape, so any that is still alive has been kept somewhere.
    if not compiling and sys.getrefcount(tape) > holders and _code_of(function) not in _CYCLIC:
        gc.collect()
        if sys.getrefcount(tape) > holders:
            raise InputError(
                "the epilogue keeps a value that is computed from the product, but it must have "
                "no side effects: return the value instead"
            )
        _CYCLIC.add(_code_of(function))
    lowered = _lowered_as_constant if compiling else _lowered
    steps = tuple(tape.steps)
    text, reason, binding = lowered(steps, outputs, tape.described(), tape.context, tape.training)
    if not compiling and (reason or refusal):
        tape.check_views()
    if not binding or refusal:
        return text, tape.captures, tape.scalars, container, reason or refusal
    return _bound(text, tape, container, binding)


def _bound(text: str, tape: Tape, container: type | None, binding: Any) -> Trace:
    """The tape's tensors and numbers, as the graph takes them."""
    uses, numbers, finals, groups = binding
    shape = tape.shape
    for axis, size in groups:
        if not surely(shape[axis] % size != 0):
            require(shape[axis] % size == 0)
        elif len(shape) > 2 and tape.offs is None and axis == -2 and _divides(size, shape[:-1]):
            return "", [], [], None, "its groups run from one matrix into the next"
        else:
            raise InputError(
                f"the epilogue makes groups of {size} rows, which do not divide {shape[axis]}: "
                "choose a divisor, or pad the rows"
            )
    captures = [
        _as_read(tape.captures[index], shapes, shape) if shapes else tape.captures[index]
        for index, shapes in uses
    ]
    packing = (container, finals, shape) if finals else container
    return text, captures, [tape.scalars[index] for index in numbers], packing, ""


def _divides(size: int, sizes: Sequence[int]) -> bool:
    return surely(math.prod(sizes) % size == 0)


def _as_read(capture: Tensor, shapes: Any, shape: tuple[int, ...]) -> Tensor:
    given, split, expanded, matrix = [sizes_at(sizes, shape) for sizes in shapes]
    if any(surely(size != wanted) for size, wanted in zip(capture.shape, given, strict=True)):
        raise InputError(
            f"the epilogue captures a tensor of shape {list(capture.shape)}, which does not "
            f"broadcast against its other operand: make it {given}"
        )
    if split:
        return capture.reshape(split).expand(expanded).reshape(matrix)
    return capture.reshape(matrix) if matrix else capture


def packed(outs: Sequence[Tensor], packing: Any) -> Any:
    """An op's outputs, as the traced function would return them."""
    if type(packing) is tuple:
        packing, finals, shape = packing
        outs = [_viewed(out, final, shape) for out, final in zip(outs, finals, strict=True)]
    return outs[0] if packing is None else packing(outs)


def _viewed(out: Tensor, final: Any, shape: tuple[int, ...]) -> Tensor:
    sizes, as_bytes = final
    out = out.view(torch.uint8) if as_bytes else out
    return out if sizes is None else out.reshape(sizes_at(sizes, shape))


def _run(function: Callable[..., Any], tape: Tape, watch: RefuseChanges | None) -> Any:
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
    code = _code_of(function)
    if watch or code not in _SEEN_CLEAN or tape.compiling or torch.is_inference_mode_enabled():
        push_function_mode(watch or _REFUSE_CHANGES)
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


def _code_of(function: Callable[..., Any]) -> Any:
    while type(function) is functools.partial:
        function = function.func
    return getattr(function, "__code__", None) or type(function)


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
) -> tuple[str, str, Any]:
    """The graph as JSON; why there is none; and what `_bound` takes, if it has anything to do."""
    try:
        graph, uses, numbers, finals, groups = lower(steps, outputs or (0,), captured, context)
    except UnsupportedError as error:
        return "", str(error), ()
    finals = finals if any(final != (None, False) for final in finals) else ()
    in_order = uses == tuple((index, ()) for index in range(len(captured)))
    recorded = sum(type(o) is tuple and o[0] == NUMBER for o in _operands(steps))
    direct = in_order and numbers == tuple(range(recorded)) and not finals and not groups
    binding = () if direct else (uses, numbers, finals, groups)
    dtype = DTYPE_NAMES[context[0]]
    if graph == Epilogue.identity(dtype):
        return "", "", binding
    try:
        check_passes(graph)
    except InputError as error:
        return "", f"with its partial results it is too large: {error}", ()
    if training:
        given = [is_differentiable(output) for output in graph.outputs]
        wanted = [True, *(capture.dtype != "bool" for capture in graph.captures)]
        try:
            if 0 in derive(graph, dtype, given, wanted, masked=True).reads:
                with_product(graph, dtype)
        except InputError as error:
            return "", f"with its backward pass it is too large: {error}", ()
    return canonical_json(graph), "", binding


def _operands(steps: Sequence[Step]) -> list[Any]:
    return [o for _, args, keywords in steps for o in (*args, *(value for _, value in keywords))]


@constant_under_dynamo
def _lowered_as_constant(
    steps: tuple[Step, ...],
    outputs: tuple[int, ...],
    captured: tuple[Captured, ...],
    context: Context,
    training: bool,
) -> tuple[str, str, Any]:
    return _lowered(steps, outputs, captured, context, training)
