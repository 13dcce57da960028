"""Lowers a tape to an epilogue graph, with the dtypes that torch would give each value."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gemmtune.core.dtypes import E8M0, FP4
from gemmtune.core.epilogue import FINE, MX_SCALES, WHOLE, Capture, Epilogue, Node, Output
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.kernels.epilogue import axes as ax
from gemmtune.kernels.epilogue import decompositions, views
from gemmtune.kernels.epilogue.builder import Builder, Value
from gemmtune.kernels.epilogue.canonicalize import normal_form
from gemmtune.kernels.epilogue.decompositions import NoRuleError
from gemmtune.kernels.epilogue.views import (
    NUMBER_RANK,
    TENSOR_RANK,
    ZERO_DIM_RANK,
    Traced,
    floats_of,
    rounded,
)
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import cached_constant

# The kinds of operand, and what follows each in its tuple.
TENSOR = "tensor"  # capture index
NUMBER = "number"  # scalar index, whether it is a float
SYMBOL = "symbol"  # capture index, whether it is a float: a number held in a 0-d tensor
LITERAL = "literal"  # the value
FLAG = "flag"  # a bool where a size could be: as a literal, False would share a tape with 0
SHAPE = "shape"  # its sizes: each an integer, or (divisor, leading axes that are multiplied, is 1)
VARIABLES = "variables"  # their numbers
OTHER = "other"  # what it is, in words

Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

Sizes = tuple[ax.Size, ...]

# A `Context` and each `Captured`, as plain tuples: in newer versions of torch, a named tuple that
# Dynamo hands to a constant function arrives empty.
Description = tuple[tuple[Any, ...], tuple[tuple[Any, ...], ...]]

CHANGES_A_TENSOR = (
    "the epilogue changes a tensor in place ({}), but it must have no side effects: "
    "return the new value, or make the change outside it"
)

_ODD = "arguments that no kernel takes"

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CASTS = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
}
_IN_PLACE_OPERATORS = "add sub mul truediv div floordiv mod matmul pow and or xor lshift rshift"
_IN_PLACE = {f"__i{op}__": op for op in _IN_PLACE_OPERATORS.split()} | {
    "__setitem__": "indexing",
    "__set__": "assignment",
}


class Context(NamedTuple):
    """What lowering needs to know of a call, besides its steps and captured tensors."""

    dtype: torch.dtype  # of the product
    dims: int  # of the product
    default_dtype: torch.dtype
    autocast: str = ""  # the device's type, if autocast is on for it
    n: int = 0  # the product's columns, or 0 if no step depends on a shape


class Captured(NamedTuple):
    """What lowering needs to know of a captured tensor."""

    dtype: torch.dtype
    dims: int
    stray: bool  # it is a CPU scalar, and the product is on a GPU
    varies: tuple[bool, ...] | None  # which sizes are not 1, if any step depends on a shape


class Lowered(NamedTuple):
    """A graph, and how a call's tensors and numbers map to its arguments and outputs.

    A captured tensor's extent is left at "full": it depends on sizes, which a tape does not hold.
    """

    graph: Epilogue
    # Each of its captured tensors: the tape's index, and the shapes of its `axes.Reading`, if any.
    captures: tuple[tuple[int, tuple[Sizes, ...]], ...]
    scalars: tuple[int, ...]  # the tape's indices
    # Each output's shape, unless the op gives it that one, and whether it is viewed as bytes.
    outputs: tuple[tuple[Sizes | None, bool], ...]
    # A leading axis, what must divide it, and whether that counts its parts and not their rows.
    groups: tuple[tuple[int, int, bool], ...]


def name_of(op: Any) -> str:
    return op if isinstance(op, str) else getattr(op, "__name__", "")


def writes_first_argument(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def lower(steps: Sequence[Step], outputs: Sequence[int], described: Description) -> Lowered:
    """Lower a tape's steps. Raises `UnsupportedError`, naming the op, if one cannot be fused."""
    _refuse_side_effects(steps)
    lowering = _Lowering(described)
    for step in steps:
        lowering.run(step)
    return lowering.finish(outputs)


@cached_constant
def kind_of(
    steps: tuple[Step, ...], described: Description
) -> tuple[torch.dtype | None, Sizes | None]:
    """The last variable's dtype and shape, or `None` for what only an unfused run can tell."""
    lowering = _Lowering(described)
    try:
        for step in steps:
            lowering.run(step)
    except InputError:
        return None, None
    last = lowering.variables[-1]
    shape = ax.described(last.shape) if lowering.shaped and not last.blocked else None
    return torch.uint8 if last.as_bytes else last.dtype, shape


def _refuse_side_effects(steps: Sequence[Step]) -> None:
    for op, operands, keywords in steps:
        name, options = name_of(op), dict(keywords)
        writes = writes_first_argument(name) or options.get("inplace") == (LITERAL, True)
        targets = [*operands[:1]] if writes else []
        if any(isinstance(t, tuple) and t[0] == TENSOR for t in [*targets, options.get("out")]):
            raise InputError(CHANGES_A_TENSOR.format(name))


def _is_torch_op(op: Any) -> bool:
    """Whether an op is torch's own. Any function may call `__torch_function__`, under any name."""
    if isinstance(op, str):
        return True
    name = name_of(op)
    spellings = (name, name.removeprefix("special_"), name.replace("_", ""))
    homes = (torch, torch.Tensor, torch.nn.functional, torch.special)
    return any(getattr(home, spelling, None) is op for home in homes for spelling in spellings)


class _Lowering:
    """Replays a tape's steps on `Traced` values, and builds the graph as it goes."""

    def __init__(self, described: Description) -> None:
        context, captured = described
        self._captured = [Captured(*each) for each in captured]
        dtype, self._dims, self._default_dtype, self._autocast, n = context
        self._builder = Builder()
        self._uses: list[tuple[int, Capture, tuple[Sizes, ...]]] = []
        self._product, self.shaped = ax.product_axes(self._dims, n), n > 0
        self._axes = self._product  # of the step that is running
        self._groups: set[tuple[int, int]] = set()
        self.variables = [Traced(self._builder.add(Node("acc")), dtype, axes=self._product)]

    def run(self, step: Step) -> None:
        op, operands, keywords = step
        spelled = name_of(op)
        name = _IN_PLACE.get(spelled, spelled.strip("_"))
        name = decompositions.ALIASES.get(name, name)
        shown = "indexing" if name == "getitem" else name or repr(op)
        in_place = writes_first_argument(spelled)
        rule = self._rule(name) if _is_torch_op(op) else None
        try:
            if rule is not None:
                result = self._pointwise(name, rule, step, in_place)
            elif op == "per_group":
                result = self._per_group(*operands)
            elif op == "traced":
                result = self._traced(*operands)
            elif name in views.RULES and isinstance(op, str) and self.shaped and not in_place:
                result = self._view(name, operands, keywords)
            else:
                raise UnsupportedError(f"{shown} is not an op that a kernel has")
        except NoRuleError as error:
            raise UnsupportedError(f"{shown} has {error.args[0] if error.args else _ODD}") from None
        self.variables.append(result)

    def _pointwise(
        self, name: str, rule: Callable[..., Traced], step: Step, in_place: bool
    ) -> Traced:
        """Apply a pointwise rule, with torch's broadcasting, autocast and in-place semantics."""
        op, operands, keywords = step
        everything = [*operands, *(operand for _, operand in keywords)]
        self._axes = self._broadcast(everything[:1] if name in ("to", "type_as") else everything)
        args = [self._operand(operand) for operand in operands]
        if name == "where" and op is not torch.where and len(args) > 1:
            args[:2] = args[1], args[0]  # the method has its condition second
        kwargs = {key: self._operand(operand) for key, operand in keywords}
        if name == "rdiv" and _is_tensor(args[-1]):
            name = "div"  # only a number's division goes through `reciprocal`
        in_place = kwargs.pop("inplace", False) or in_place
        if kwargs.get("out") is None:
            kwargs.pop("out", None)
        result = _call(rule, args, kwargs)
        if in_place:
            return self._assign(args[0], result)
        if self._autocast == "cuda":
            dtypes = [x.dtype for x in (*args, *kwargs.values()) if _is_tensor(x)]
            widest = name == "addcmul" and torch.float32 in dtypes
            if widest or name in decompositions.AUTOCAST_TO_FLOAT32:
                result = Traced(result.value, torch.float32)
        result.axes, result.rank = self._axes, TENSOR_RANK if self._axes else ZERO_DIM_RANK
        return result

    def _broadcast(self, operands: Sequence[Any]) -> ax.Axes:
        """The axes of a pointwise op's result."""
        traced = [self.variables[operand] for operand in operands if isinstance(operand, int)]
        if any(variable.stored is not None for variable in traced):
            raise NoRuleError("an operand that is packed, blocked or viewed as bytes")
        axes = ax.broadcast([variable.axes for variable in traced] or [self._product])
        for operand in operands:
            varies = self._captured[operand[1]].varies if _is_kind(operand, TENSOR) else None
            if not varies:
                continue
            axes = ((),) * (len(varies) - len(axes)) + axes
            # Along a reduced axis, it can only be as long as the product.
            lacking = [i for i in range(-len(varies), 0) if varies[i] and not axes[i]]
            if lacking and len(axes) != self._dims:
                raise NoRuleError("a captured tensor that is larger than its other operand")
            wanted = tuple(self._product[i] if i in lacking else () for i in range(-len(axes), 0))
            axes = ax.broadcast([axes, wanted])
        return axes

    def _view(
        self, name: str, operands: Sequence[Any], keywords: Sequence[tuple[str, Any]]
    ) -> Traced:
        """Apply a rule of `views.py`: a view, slice, join or reduction."""
        for operand in (*operands, *(operand for _, operand in keywords)):
            if _is_kind(operand, TENSOR) or _is_kind(operand, SYMBOL):
                raise NoRuleError("an argument that is not computed from the product")
        args = [self._operand(operand) for operand in operands]
        kwargs = {"dim" if key == "axis" else key: self._operand(o) for key, o in keywords}
        inputs = args[0] if args and isinstance(args[0], list) else args[:1]
        if not inputs or not all(isinstance(x, Traced) for x in inputs):
            raise NoRuleError
        packed = name not in (*views.RESHAPES, "to_blocked")
        as_bytes = args[1:] == [torch.uint8]
        if any((x.blocked and not as_bytes) or (packed and x.stored is not None) for x in inputs):
            raise NoRuleError("an operand that is packed, blocked or viewed as bytes")
        if name in ("view", "reshape") and _is_kind(operands[-1], SHAPE):
            args[-1] = self._with_ones(args[-1], operands[-1][1], inputs[0])
        if name in views.AUTOCAST_TO_FLOAT32.get(self._autocast, ()) and inputs[0].dtype in _FLOATS:
            kwargs["dtype"] = kwargs.get("dtype") or torch.float32
        result: Traced = _call(views.RULES[name], args, kwargs)
        self._groups.update((f.axis, f.step) for f in ax.factors_of(result.axes) if f.axis < -1)
        return result

    def _with_ones(self, shape: Sequence[int], sizes: Sequence[Any], input: Traced) -> Any:
        """Keep a view's size of 1 as 1, unless it is all that is left of the input's rows."""
        present = {factor.axis for factor in ax.factors_of(input.axes)}
        return tuple(
            1 if type(size) is tuple and size[2] and not present & set(size[1]) else value
            for value, size in zip(shape, sizes, strict=True)
        )

    def _per_group(self, like: int, tensor: Any) -> Traced:
        axes = self.variables[like].axes
        dtype, _, _, varies = self._checked(tensor[1])
        if len(axes) != 2 or axes[0] != self._product[0] or varies is None:
            raise NoRuleError("a value whose rows are not the product's")
        axes = (axes[0], axes[1] if varies[-1] else ())
        capture = Capture(DTYPE_NAMES[dtype], "full", ax.grain_of(axes), per_group=True)
        return Traced(self._use(tensor[1], capture, ()), dtype, aliased=True, axes=axes)

    def _traced(self, tensor: Any, width: Any) -> Traced:
        self._axes = ax.product_axes(self._dims, width[1])
        traced: Traced = self._operand(tensor)
        return traced.view(axes=self._axes)

    def finish(self, outputs: Sequence[int]) -> Lowered:
        stored = [self.variables[variable] for variable in outputs]
        try:
            graph, uses, scalars = normal_form(
                self._builder,
                [(self._output(variable), ax.width_of(variable.axes)) for variable in stored],
                [capture for _, capture, _ in self._uses],
                ax.size_of(self._product[-1]),
            )
        except InputError as error:
            raise UnsupportedError(str(error)) from None
        return Lowered(
            graph,
            tuple((self._uses[use][0], self._uses[use][2]) for use in uses),
            tuple(scalars),
            tuple((self._final_shape(variable), variable.as_bytes) for variable in stored),
            tuple(sorted(self._divisors())),
        )

    def _divisors(self) -> Iterator[tuple[int, int, bool]]:
        """What must divide each leading axis, as `Lowered.groups` lists it."""
        for axis, step in self._groups:
            is_share = step >= WHOLE
            if (divisor := ax.stand_in(axis) // step if is_share else step) > 1:
                yield axis, divisor, is_share

    def _output(self, variable: Traced) -> Output:
        value, dtype = variable.value, DTYPE_NAMES[variable.dtype]
        if value.node.op == "cast" and value.node.dtype == dtype:
            value = Value(self._builder, value.node.args[0])  # storing it rounds it
        return Output(value.place, dtype, ax.grain_of(variable.axes), blocked=variable.blocked)

    def _final_shape(self, variable: Traced) -> Sizes | None:
        """The shape that torch would give an output, or `None` if the op gives it that one."""
        sizes = [ax.size_of(ax.factors_of(variable.axes, axis)) for axis in range(-self._dims, 0)]
        sizes[-1] //= 2 if DTYPE_NAMES[variable.dtype] == FP4 else 1
        if variable.blocked and len(variable.axes) != self._dims:
            raise UnsupportedError("to_blocked has dimensions that are not the product's")
        if variable.blocked or variable.shape == tuple(sizes):
            return None
        assert math.prod(sizes) == math.prod(variable.shape)
        return ax.described(variable.shape)

    def _operand(self, operand: Any) -> Any:
        """Decode one of a step's operands."""
        if isinstance(operand, int):
            return self.variables[operand]
        kind, *details = operand
        if kind in (LITERAL, FLAG):
            return details[0]
        if kind == VARIABLES:
            return [self.variables[variable] for variable in details[0]]
        if kind == SHAPE:
            return tuple(self._size(size) for size in details[0])
        if kind == OTHER:
            raise NoRuleError(details[0])
        if kind == TENSOR:
            dtype, dims, _, varies = self._checked(details[0])
            value = self._capture(details[0], dtype, varies)
            return Traced(value, dtype, TENSOR_RANK if dims else ZERO_DIM_RANK)
        index, is_float = details
        if kind == SYMBOL:
            value = self._capture(index, torch.float32, self._captured[index].varies)
        else:
            value = self._builder.add(Node("scalar", index=index))
        return Traced(value, self._default_dtype if is_float else torch.int64, NUMBER_RANK)

    def _size(self, size: Any) -> int:
        if type(size) is not tuple:
            return size
        whole = math.prod(map(ax.stand_in, size[1]))
        if whole % size[0] and not size[2]:
            raise NoRuleError("sizes that do not divide its axes")
        return 1 if whole % size[0] else whole // size[0]

    def _checked(self, index: int) -> Captured:
        dtype, dims, stray, varies = self._captured[index]
        if stray:
            raise NoRuleError("a captured tensor on the CPU")
        if dtype not in (*_FLOATS, torch.bool):
            raise NoRuleError(f"a captured tensor of {dtype}")
        if dims > self._dims and varies is None:
            raise NoRuleError("a captured tensor with more dimensions than the product")
        return self._captured[index]

    def _capture(self, index: int, dtype: torch.dtype, varies: tuple[bool, ...] | None) -> Value:
        if varies is None:
            return self._use(index, Capture(DTYPE_NAMES[dtype], "full", FINE), ())
        if len(varies) > len(self._axes):  # only its dtype is wanted
            return self._builder.value(0)
        grain, *shapes = ax.reading(self._axes, varies, self._dims)
        capture = Capture(DTYPE_NAMES[dtype], "full", grain)
        return self._use(index, capture, tuple(map(ax.described, shapes)))

    def _use(self, index: int, capture: Capture, shapes: tuple[Sizes, ...]) -> Value:
        if (index, capture, shapes) not in self._uses:
            self._uses.append((index, capture, shapes))
        return self._builder.add(Node("capture", index=self._uses.index((index, capture, shapes))))

    def _rule(self, name: str) -> Callable[..., Traced] | None:
        for table, apply in (
            (decompositions.ARITHMETIC, self._arithmetic),
            (decompositions.COMPARISONS, self._comparison),
            (decompositions.LOGIC, self._logic),
        ):
            if name in table:
                return functools.partial(apply, name, table[name])
        if name in _CASTS:
            return lambda input: self._cast(input, _CASTS[name])
        special: dict[str, Callable[..., Traced]] = {
            "to": self._to,
            "type": self._cast,
            "type_as": lambda input, other: self._to(input, other),
            "where": self._where,
            "masked_fill": self._masked_fill,
            "max": lambda input, other: self._extreme("maximum", input, other),
            "min": lambda input, other: self._extreme("minimum", input, other),
            "zeros_like": lambda input, dtype=None: self._filled(input, 0.0, dtype),
            "ones_like": lambda input, dtype=None: self._filled(input, 1.0, dtype),
            "full_like": self._filled,
            "clone": lambda input: Traced(input.value, input.dtype),
            "detach": lambda input: input.view(value=_detached(input)),
            "nvfp4_scale": views.nvfp4_scale,
            "contiguous": lambda input: input,
            "pos": lambda input: input,
        }
        return special.get(name)

    def _arithmetic(
        self, name: str, rule: decompositions.Rule, /, *args: Any, **kwargs: Any
    ) -> Traced:
        operands = [*args, *kwargs.values()]
        if name == "pow" and any(isinstance(operand, Traced) for operand in operands[1:]):
            raise NoRuleError("an exponent that is not a Python number")
        if any(map(_is_tensor, operands[1:])):
            rule = decompositions.CLAMPS_TO_TENSORS.get(name, rule)
        return Traced(_on_floats(rule, args, kwargs), _promoted(operands))

    def _comparison(
        self, name: str, rule: decompositions.Rule, /, *args: Any, **kwargs: Any
    ) -> Traced:
        # Torch rounds a 0-d tensor to the other operand's dtype.
        dtypes = [x.dtype for x in args if _has_rank(x, TENSOR_RANK) and x.dtype in _FLOATS]
        operands = [
            Traced(rounded(x.value, dtypes[0]), dtypes[0])
            if dtypes and _has_rank(x, ZERO_DIM_RANK) and x.dtype not in (dtypes[0], torch.bool)
            else x
            for x in args
        ]
        return Traced(_on_floats(rule, operands, kwargs), torch.bool)

    def _logic(self, name: str, rule: decompositions.Rule, /, *args: Any) -> Traced:
        return Traced(_call(rule, [_boolean(arg) for arg in args], {}), torch.bool)

    def _where(self, condition: Any, input: Any, other: Any) -> Traced:
        chosen = _boolean(condition).where(floats_of(input), floats_of(other))
        return Traced(chosen, _promoted([input, other]))

    def _masked_fill(self, input: Any, mask: Any, value: Any) -> Traced:
        return Traced(_boolean(mask).where(floats_of(value), floats_of(input)), _promoted([input]))

    def _extreme(self, op: str, input: Any, other: Any) -> Traced:
        if not _is_tensor(other):
            raise NoRuleError
        return self._arithmetic(op, decompositions.ARITHMETIC[op], input, other)

    def _filled(self, input: Any, fill_value: Any, dtype: torch.dtype | None = None) -> Traced:
        dtype = dtype or input.dtype
        if input not in self.variables or dtype not in _FLOATS:
            raise NoRuleError
        value = fill_value if isinstance(fill_value, float) else floats_of(fill_value)
        return Traced(self._builder.value(value), dtype)

    def _to(self, input: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Traced:
        named = [target for target in (*targets, dtype) if target is not None]
        if len(named) > 1 or device is not None:
            raise NoRuleError
        if not named:
            return input
        return self._cast(input, named[0].dtype if _is_tensor(named[0]) else named[0])

    def _cast(self, input: Traced, dtype: Any) -> Traced:
        if input not in self.variables:
            raise NoRuleError("a captured tensor to convert: write tensor.to(acc.dtype)")
        if dtype == input.dtype and input.value.node.op in MX_SCALES:
            return input
        if DTYPE_NAMES.get(dtype) in (None, E8M0, FP4):
            raise NoRuleError(f"the target {dtype}" if isinstance(dtype, torch.dtype) else _ODD)
        if dtype == torch.bool:
            return input if input.dtype == dtype else Traced(floats_of(input)("ne", 0), dtype)
        value = rounded(floats_of(input), dtype)
        if dtype != input.dtype:
            return Traced(value, dtype)
        if value is input.value:
            return input
        input.aliased = True  # torch returns the same tensor, but here only the result is rounded
        return Traced(value, dtype, aliased=True)

    def _assign(self, target: Traced, result: Traced) -> Traced:
        """Apply an in-place op, by giving `target` the result's value."""
        if target.aliased:
            raise NoRuleError("a target that a cast or a view shares with another value")
        if target.axes != self._axes:
            raise NoRuleError("a result that is larger than its target")
        if (target.dtype == torch.bool) != (result.dtype == torch.bool):
            raise NoRuleError("a result of another type than its target")
        target.value = result.value
        return target


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a rule, or raise `NoRuleError` if it does not take these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise NoRuleError from None
    return function(*args, **kwargs)


def _on_floats(rule: decompositions.Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
    def convert(operand: Any) -> Any:
        if isinstance(operand, bool | torch.dtype):
            raise NoRuleError
        return floats_of(operand) if isinstance(operand, Traced) else operand

    return _call(rule, [convert(arg) for arg in args], {k: convert(v) for k, v in kwargs.items()})


def _is_kind(operand: Any, kind: str) -> bool:
    return isinstance(operand, tuple) and operand[0] == kind


def _has_rank(operand: Any, rank: int) -> bool:
    return isinstance(operand, Traced) and operand.rank == rank


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, Traced) and operand.rank != NUMBER_RANK


def _detached(operand: Traced) -> Value:
    return operand.value if operand.dtype == torch.bool else operand.value("detach")


def _boolean(operand: Any) -> Value:
    if not isinstance(operand, Traced) or operand.dtype != torch.bool:
        raise NoRuleError("an operand that is not a boolean tensor")
    return operand.value


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    """The dtype that torch's type promotion gives these operands."""
    floats = [x for x in operands if isinstance(x, Traced) and x.dtype.is_floating_point]
    if not floats:
        raise NoRuleError("no floating-point operand")
    if narrow := [x.dtype for x in floats if x.dtype.itemsize == 1]:
        raise NoRuleError(f"an operand of {narrow[0]}: call .float() on it first")
    rank = max(x.rank for x in floats)
    dtypes = {x.dtype for x in floats if x.rank == rank}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    if dtype not in _FLOATS:
        raise NoRuleError(f"a result of {dtype}")
    return dtype
