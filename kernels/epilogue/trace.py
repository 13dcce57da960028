"""Traces a user's function to an epilogue graph and its run-time arguments."""

import functools
import gc
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, UnsupportedError, first_line
from gemmtune.core.keys import canonical_json
from gemmtune.kernels.epilogue.autodiff import derive, is_differentiable, with_product
from gemmtune.kernels.epilogue.axes import MisfitError
from gemmtune.kernels.epilogue.lower import (
    CHANGES_A_TENSOR,
    NUMBER,
    Context,
    Description,
    Step,
    lower,
    writes_first_argument,
)
from gemmtune.kernels.epilogue.randomness import Draws, is_python_generator, is_random
from gemmtune.kernels.epilogue.reads import reads_of
from gemmtune.kernels.epilogue.side_effects import Surroundings
from gemmtune.kernels.epilogue.split import check_passes
from gemmtune.kernels.epilogue.tape import Proxy, StopRecordingError, Tape, autocast_on, sizes_at
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import (
    constant_under_dynamo,
    is_library_op,
    pop_function_mode,
    push_function_mode,
    require,
    surely,
    version_of,
)
from gemmtune.torch_compat.effects import INSTANCE, effects_since, snapshot

MAX_TAPES = 4096

_SEEN_STEADY: set[Any] = set()  # they left their Python surroundings as they were
_CYCLIC: set[Any] = set()  # their proxies live until a collection, which is too slow to repeat

_MAY_DRAW = "it can reach a random generator of Python or NumPy"
_KEEPS_A_VALUE = (
    "the epilogue keeps a value that is computed from the product, but it must have no side "
    "effects: return the value instead"
)


class Trace(NamedTuple):
    """An epilogue's graph and run-time arguments, or the reason why it cannot be fused."""

    text: str  # the graph as JSON, or "" for the identity
    captures: Sequence[Tensor] = ()
    scalars: Sequence[float] = ()
    packing: Any = None  # for `packed`
    refusal: str = ""
    any_rows: bool = False  # the product's row count had no part in an eager recording


def refused(reason: str) -> Trace:
    return Trace("", refusal=reason)


class Watch(TorchFunctionMode):
    """A mode that sees the ops with no proxy. It refuses in-place ones, and notes random ones."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and type(args[0]) is Proxy:
            return Proxy.__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if writes_first_argument(name) or kwargs.get("out") is not None or kwargs.get("inplace"):
            raise InputError(CHANGES_A_TENSOR.format(name))
        if is_random(name) or is_library_op(func):
            return self.draws.call(func, args, kwargs)
        return func(*args, **kwargs)


def trace(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    compiling: bool = False,
    offs: Tensor | None = None,
    draws: Draws | None = None,
    watch: Watch | None = None,
) -> Trace:
    """Run `function` on a stand-in for a product of this shape, dtype and device.

    The captured tensors' extents are all "full": a site narrows them, from their shapes. `offs`
    is given if it splits the rows. `draws` gets what must be taken back before the function runs
    again. `watch` sees every torch function that is called, and must have the same `draws`.
    """
    draws = draws or Draws()
    call = function, shape, dtype, device, compiling, offs, draws, watch
    if compiling or _code_of(function) in _SEEN_STEADY:
        return _record(*call)
    # A change that a second run does not repeat, such as filling a cache, does no harm.
    for _ in range(2):
        surroundings = Surroundings(function)
        holds_generator = any(map(is_python_generator, surroundings.values))
        if holds_generator and _may_read_generator(function):
            # Its draws cannot be told from another thread's and taken back, so it runs only once.
            return refused(_MAY_DRAW) if draws.may_run_again else _record(*call)
        found = _record(*call)
        if (changed := surroundings.changed()) is None:
            if not holds_generator and len(_SEEN_STEADY) < MAX_TAPES:
                _SEEN_STEADY.add(_code_of(function))
            return found
        draws.take_back()
    raise InputError(
        f"the epilogue changes `{changed}` each time that it runs, but it must have no side "
        "effects: change it outside the function"
    )


def _may_read_generator(function: Callable[..., Any]) -> bool:
    """Whether the function's code reads a Python generator, or has reads that cannot be listed."""
    reads = reads_of(function)
    return reads is None or any(map(is_python_generator, reads[0]))


def _record(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    compiling: bool,
    offs: Tensor | None,
    draws: Draws,
    watch: Watch | None,
) -> Trace:
    """Run the function once on a new tape, and lower that."""
    context = Context(dtype, len(shape), torch.get_default_dtype(), autocast_on(device))
    tape = Tape(shape, device, context, compiling, offs)
    result, refusal = None, ""
    holders = 0 if compiling else sys.getrefcount(tape)
    try:
        if torch.compiler.is_dynamo_compiling():
            result = _run_under_dynamo(function, tape, draws)
        else:
            result = _run(function, tape, watch or Watch(draws))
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
            raise InputError(_KEEPS_A_VALUE)
        _CYCLIC.add(_code_of(function))
    lowered = _lowered_as_constant if compiling else _lowered
    steps = tuple(tape.steps)
    text, reason, binding = lowered(steps, outputs, tape.described(), tape.training)
    if not compiling and (reason or refusal):
        tape.check_views()
    if not binding or refusal:
        any_rows = not tape.reads_rows
        return Trace(text, tape.captures, tape.scalars, container, reason or refusal, any_rows)
    return _bound(text, tape, container, binding)


def _bound(text: str, tape: Tape, container: type | None, binding: Any) -> Trace:
    """Check the product's shape against a graph, and arrange the tape's arguments for it."""
    uses, numbers, finals, groups = binding
    shape = tape.shape
    for axis, size, counts_parts in groups:
        tape.note_rows_read()
        if counts_parts and not surely(shape[axis] % size == 0):
            return refused("a view cuts across the product's axes")
        if not surely(shape[axis] % size != 0):
            require(shape[axis] % size == 0)
        elif len(shape) > 2 and tape.offs is None and axis == -2 and _divides(size, shape[:-1]):
            return refused("its groups run from one matrix into the next")
        else:
            raise MisfitError(
                f"the epilogue makes groups of {size} rows, which do not divide {shape[axis]}: "
                "choose a divisor, or pad the rows"
            )
    captures = [
        _as_read(tape.captures[index], shapes, tape) if shapes else tape.captures[index]
        for index, shapes in uses
    ]
    packing = (container, finals) if finals else container
    scalars = [tape.scalars[index] for index in numbers]
    return Trace(text, captures, scalars, packing, "", not tape.reads_rows)


def _divides(size: int, sizes: Sequence[int]) -> bool:
    return surely(math.prod(sizes) % size == 0)


def _as_read(capture: Tensor, shapes: Any, tape: Tape) -> Tensor:
    """Reshape a captured tensor to the matrix that the graph reads, by an `axes.Reading`."""
    given, split, expanded, matrix = [sizes_at(sizes, tape.shape) for sizes in shapes]
    if any(surely(size != wanted) for size, wanted in zip(capture.shape, given, strict=True)):
        raise MisfitError(
            f"the epilogue captures a tensor of shape {list(capture.shape)}, which does not "
            f"broadcast against its other operand: make it {given}"
        )
    if split:
        return capture.reshape(split).expand(expanded).reshape(matrix)
    return capture.reshape(matrix) if matrix else capture


def packed(outs: Sequence[Tensor], packing: Any, shape: tuple[int, ...]) -> Any:
    """An op's outputs, as the traced function would return them for a product of this shape."""
    if type(packing) is tuple:
        packing, finals = packing
        outs = [_viewed(out, final, shape) for out, final in zip(outs, finals, strict=True)]
    return outs[0] if packing is None else packing(outs)


def _viewed(out: Tensor, final: Any, shape: tuple[int, ...]) -> Tensor:
    sizes, as_bytes = final
    out = out.view(torch.uint8) if as_bytes else out
    return out if sizes is None else out.reshape(sizes_at(sizes, shape))


def _run(function: Callable[..., Any], tape: Tape, watch: Watch) -> Any:
    """Call the function on a proxy. It must not change captured tensors, which are read later.

    The version counters catch the changes that no op's name shows.
    """
    versions: list[tuple[Tensor, int | None]] = []
    tape.versions = None if tape.compiling else versions
    push_function_mode(watch)
    try:
        result = function(Proxy(tape, 0))
    finally:
        pop_function_mode()
    for tensor, version in versions:
        if version_of(tensor) != version:
            raise InputError(CHANGES_A_TENSOR.format("one that it has used"))
    return result


def _run_under_dynamo(function: Callable[..., Any], tape: Tape, draws: Draws) -> Any:
    """`_run` with no mode, which Dynamo refuses in a checkpoint. Its records show what was done."""
    before = snapshot(function, Proxy)
    try:
        return function(Proxy(tape, 0))
    finally:
        changes, ops = effects_since(before, function, Proxy)
        if INSTANCE in changes:
            raise InputError(_KEEPS_A_VALUE)
        if changes:
            draws.irreversible = "changes a Python object"
        for name, writes in ops:
            if writes or writes_first_argument(name):
                raise InputError(CHANGES_A_TENSOR.format(name))
            if is_random(name):
                draws.irreversible = "draws random numbers"


def _code_of(function: Callable[..., Any]) -> Any:
    while type(function) is functools.partial:
        function = function.func
    return getattr(function, "__code__", None) or type(function)


def _variables(result: Any, tape: Tape) -> tuple[int, ...]:
    """The variables in a function's tuple or list of results, or () if any is something else."""
    if type(result) is not tuple and type(result) is not list:
        return ()
    variables = [item.variable for item in result if type(item) is Proxy and item.tape is tape]
    return tuple(variables) if len(variables) == len(result) else ()


@functools.lru_cache(maxsize=MAX_TAPES)
def _lowered(
    steps: tuple[Step, ...], outputs: tuple[int, ...], described: Description, training: bool
) -> tuple[str, str, Any]:
    """Lower a tape to its graph as JSON, any reason why there is none, and `_bound`'s `binding`."""
    try:
        graph, uses, numbers, finals, groups = lower(steps, outputs or (0,), described)
    except UnsupportedError as error:
        return "", str(error), ()
    context, captured = described
    dtype = Context(*context).dtype
    finals = finals if any(final != (None, False) for final in finals) else ()
    in_order = uses == tuple((index, ()) for index in range(len(captured)))
    recorded = sum(type(o) is tuple and o[0] == NUMBER for o in _operands(steps))
    direct = in_order and numbers == tuple(range(recorded)) and not finals and not groups
    binding = () if direct else (uses, numbers, finals, groups)
    if graph == Epilogue.identity(DTYPE_NAMES[dtype]):
        return "", "", binding
    if reason := why_too_large(graph, dtype, training):
        return "", reason, ()
    return canonical_json(graph), "", binding


def why_too_large(graph: Epilogue, dtype: torch.dtype, training: bool) -> str:
    """Why a graph's passes or its derivative would exceed a limit, or "" if none would."""
    try:
        check_passes(graph)
    except InputError as error:
        return f"with its partial results it is too large: {error}"
    if training:
        given = [is_differentiable(output) for output in graph.outputs]
        wanted = [True, *(capture.dtype != "bool" for capture in graph.captures)]
        try:
            if 0 in derive(graph, DTYPE_NAMES[dtype], given, wanted, masked=True).reads:
                with_product(graph, DTYPE_NAMES[dtype])
        except InputError as error:
            return f"with its backward pass it is too large: {error}"
    return ""


def _operands(steps: Sequence[Step]) -> list[Any]:
    return [o for _, args, keywords in steps for o in (*args, *(value for _, value in keywords))]


@constant_under_dynamo
def _lowered_as_constant(
    steps: tuple[Step, ...], outputs: tuple[int, ...], described: Description, training: bool
) -> tuple[str, str, Any]:
    """`_lowered`, for Dynamo to call and not trace."""
    try:
        return _lowered(steps, outputs, described, training)
    except MisfitError as error:  # torch will say whether it takes those shapes
        return "", str(error), ()
