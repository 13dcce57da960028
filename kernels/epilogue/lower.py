"""A tape as an epilogue graph, with the dtypes that torch would give each value."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmtune.core.dtypes import Dtype
from gemmtune.core.epilogue import Capture, Epilogue, Node
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.kernels.epilogue import rules
from gemmtune.kernels.epilogue.builder import Builder, Value
from gemmtune.kernels.epilogue.rules import NoRuleError
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import constant_under_dynamo

# The kinds of operand, and what follows each in its tuple.
TENSOR = "tensor"  # capture index
NUMBER = "number"  # scalar index, whether it is a float
SYMBOL = "symbol"  # capture index, whether it is a float: a number held in a 0-d tensor
LITERAL = "literal"  # the value
OTHER = "other"  # what it is, in words

Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

# The product's dtype and number of dimensions; the default dtype; whether CUDA's autocast is on.
Context = tuple[torch.dtype, int, torch.dtype, bool]

# A captured tensor's dtype and number of dimensions; whether it is a CPU scalar beside a GPU.
Captured = tuple[torch.dtype, int, bool]

CHANGES_A_TENSOR = (
    "the epilogue changes a tensor in place ({}), but it must have no side effects: "
    "return the new value, or make the change outside it"
)

_ODD = "arguments that no kernel takes"

# In type promotion a float of a higher rank decides.
_NUMBER_RANK, _ZERO_DIM_RANK, _TENSOR_RANK = range(3)

_CASTS = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
}
_IN_PLACE_OPERATORS = "add sub mul truediv div floordiv mod matmul pow and or xor lshift rshift"
_IN_PLACE = {f"__i{op}__": op for op in _IN_PLACE_OPERATORS.split()} | {"__setitem__": "indexing"}


@dataclass(eq=False)
class _Tensor:
    """What torch would hold. Variables that alias each other share one of these."""

    value: Value
    dtype: torch.dtype
    rank: int = _TENSOR_RANK
    aliased: bool = False  # torch would share its memory with another of these


def name_of(op: Any) -> str:
    return op if isinstance(op, str) else getattr(op, "__name__", "")


def writes_first_argument(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def lower(
    steps: Sequence[Step], outputs: Sequence[int], captured: Sequence[Captured], context: Context
) -> Epilogue:
    """Raises `UnsupportedError`, naming the op, for what only runs unfused.

    A captured tensor's extent is left at "full": it depends on sizes, which a tape does not hold.
    """
    _refuse_side_effects(steps)
    lowering = _Lowering(captured, context)
    for step in steps:
        lowering.run(step)
    return lowering.finish(outputs)


@constant_under_dynamo
def dtype_of(
    steps: tuple[Step, ...], captured: tuple[Captured, ...], context: Context
) -> torch.dtype | None:
    """The last variable's dtype, or `None` if the tape cannot be fused."""
    return _dtype_of(steps, captured, context)


@functools.lru_cache(maxsize=1024)
def _dtype_of(
    steps: tuple[Step, ...], captured: tuple[Captured, ...], context: Context
) -> torch.dtype | None:
    lowering = _Lowering(captured, context)
    try:
        for step in steps:
            lowering.run(step)
    except UnsupportedError:
        return None
    return lowering.variables[-1].dtype


def _refuse_side_effects(steps: Sequence[Step]) -> None:
    for op, operands, keywords in steps:
        name, options = name_of(op), dict(keywords)
        writes = writes_first_argument(name) or options.get("inplace") == (LITERAL, True)
        targets = [*operands[:1]] if writes else []
        if any(isinstance(t, tuple) and t[0] == TENSOR for t in [*targets, options.get("out")]):
            raise InputError(CHANGES_A_TENSOR.format(name))


def _is_torch_op(op: Any) -> bool:
    """Any function may call `__torch_function__`, so a familiar name proves nothing."""
    if isinstance(op, str):
        return True
    name = name_of(op)
    spellings = (name, name.removeprefix("special_"), name.replace("_", ""))
    homes = (torch, torch.Tensor, torch.nn.functional, torch.special)
    return any(getattr(home, spelling, None) is op for home in homes for spelling in spellings)


class _Lowering:
    def __init__(self, captured: Sequence[Captured], context: Context) -> None:
        self._captured = captured
        dtype, self._dims, self._default_dtype, self._autocast = context
        self._builder = Builder()
        self._captures: dict[int, Capture] = {}
        self._scalars = 0
        self.variables = [_Tensor(self._builder.add(Node("acc")), dtype)]

    def run(self, step: Step) -> None:
        op, operands, keywords = step
        spelled = name_of(op)
        in_place = writes_first_argument(spelled)
        name = _IN_PLACE.get(spelled, spelled.strip("_"))
        name = rules.ALIASES.get(name, name)
        shown = "indexing" if name == "getitem" else name or repr(op)
        rule = self._rule(name) if _is_torch_op(op) else None
        if rule is None:
            raise UnsupportedError(f"{shown} is not a pointwise op that a kernel has")
        try:
            args = [self._operand(operand) for operand in operands]
            if name == "where" and op is not torch.where and len(args) > 1:
                args[:2] = args[1], args[0]  # the method has its condition second
            kwargs = {key: self._operand(operand) for key, operand in keywords}
            if name == "rdiv" and getattr(args[-1], "rank", _NUMBER_RANK) != _NUMBER_RANK:
                name = "div"  # only a number's division goes through `reciprocal`
            in_place = kwargs.pop("inplace", False) or in_place
            if kwargs.get("out") is None:
                kwargs.pop("out", None)
            result = _call(rule, args, kwargs)
            if in_place:
                result = self._assign(args[0], result)
            elif self._autocast and name in rules.AUTOCAST_TO_FLOAT32:
                result = _Tensor(result.value, torch.float32)
        except NoRuleError as error:
            raise UnsupportedError(f"{shown} has {error.args[0] if error.args else _ODD}") from None
        self.variables.append(result)

    def finish(self, outputs: Sequence[int]) -> Epilogue:
        stored: list[tuple[Value, Dtype]] = []
        for variable in outputs:
            value, dtype = self.variables[variable].value, self.variables[variable].dtype
            if value.node.op == "cast" and value.node.dtype == DTYPE_NAMES[dtype]:
                value = Value(self._builder, value.node.args[0])  # storing it rounds it
            stored.append((value, DTYPE_NAMES[dtype]))
        captures = [self._captures[index] for index in range(len(self._captures))]
        try:
            return self._builder.finish(stored, captures, self._scalars)
        except InputError as error:
            raise UnsupportedError(str(error)) from None

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, int):
            return self.variables[operand]
        kind, *details = operand
        if kind == LITERAL:
            return details[0]
        if kind == OTHER:
            raise NoRuleError(details[0])
        if kind == TENSOR:
            index = details[0]
            dtype, dims, stray = self._captured[index]
            if stray:
                raise NoRuleError("a captured tensor on the CPU")
            if dtype not in DTYPE_NAMES:
                raise NoRuleError(f"a captured tensor of {dtype}")
            if dims > self._dims:
                raise NoRuleError("a captured tensor with more dimensions than the product")
            rank = _TENSOR_RANK if dims else _ZERO_DIM_RANK
            return _Tensor(self._capture(index, dtype), dtype, rank)
        index, is_float = details
        if kind == SYMBOL:
            value = self._capture(index, torch.float32)
        else:
            value = self._builder.add(Node("scalar", index=index))
            self._scalars = max(self._scalars, index + 1)
        return _Tensor(value, self._default_dtype if is_float else torch.int64, _NUMBER_RANK)

    def _capture(self, index: int, dtype: torch.dtype) -> Value:
        self._captures[index] = Capture(DTYPE_NAMES[dtype], "full")
        return self._builder.add(Node("capture", index=index))

    def _rule(self, name: str) -> Callable[..., _Tensor] | None:
        for table, apply in (
            (rules.ARITHMETIC, self._arithmetic),
            (rules.COMPARISONS, self._comparison),
            (rules.LOGIC, self._logic),
        ):
            if name in table:
                return functools.partial(apply, name, table[name])
        if name in _CASTS:
            return lambda input: self._cast(input, _CASTS[name])
        special: dict[str, Callable[..., _Tensor]] = {
            "to": self._to,
            "type": lambda input, dtype: self._cast(input, dtype),
            "type_as": lambda input, other: self._to(input, other),
            "where": self._where,
            "masked_fill": self._masked_fill,
            "max": lambda input, other: self._extreme("maximum", input, other),
            "min": lambda input, other: self._extreme("minimum", input, other),
            "zeros_like": lambda input, dtype=None: self._filled(input, 0.0, dtype),
            "ones_like": lambda input, dtype=None: self._filled(input, 1.0, dtype),
            "full_like": self._filled,
            "clone": lambda input: _Tensor(input.value, input.dtype),
            "contiguous": lambda input: input,
            "pos": lambda input: input,
        }
        return special.get(name)

    def _arithmetic(self, name: str, rule: rules.Rule, /, *args: Any, **kwargs: Any) -> _Tensor:
        operands = [*args, *kwargs.values()]
        if name == "pow" and any(isinstance(operand, _Tensor) for operand in operands[1:]):
            raise NoRuleError("an exponent that is not a Python number")
        return _Tensor(_on_floats(rule, args, kwargs), _promoted(operands))

    def _comparison(self, name: str, rule: rules.Rule, /, *args: Any, **kwargs: Any) -> _Tensor:
        return _Tensor(_on_floats(rule, args, kwargs), torch.bool)

    def _logic(self, name: str, rule: rules.Rule, /, *args: Any) -> _Tensor:
        return _Tensor(_call(rule, [_boolean(arg) for arg in args], {}), torch.bool)

    def _where(self, condition: Any, input: Any, other: Any) -> _Tensor:
        chosen = _boolean(condition).where(_float(input), _float(other))
        return _Tensor(chosen, _promoted([input, other]))

    def _masked_fill(self, input: Any, mask: Any, value: Any) -> _Tensor:
        return _Tensor(_boolean(mask).where(_float(value), _float(input)), _promoted([input]))

    def _extreme(self, op: str, input: Any, other: Any) -> _Tensor:
        if not isinstance(other, _Tensor) or other.rank == _NUMBER_RANK:
            raise NoRuleError("a dimension, so it is a reduction")
        return self._arithmetic(op, rules.ARITHMETIC[op], input, other)

    def _filled(self, input: Any, fill_value: Any, dtype: torch.dtype | None = None) -> _Tensor:
        dtype = dtype or input.dtype
        if input not in self.variables or dtype not in DTYPE_NAMES or dtype == torch.bool:
            raise NoRuleError
        value = fill_value if isinstance(fill_value, float) else _float(fill_value)
        return _Tensor(self._builder.value(value), dtype)

    def _to(self, input: Any, *targets: Any, dtype: Any = None, device: Any = None) -> _Tensor:
        named = [target for target in (*targets, dtype) if target is not None]
        if len(named) > 1 or device is not None:
            raise NoRuleError
        target = named[0] if named else input
        if isinstance(target, _Tensor) and target.rank != _NUMBER_RANK:
            target = target.dtype
        return self._cast(input, target) if named else input

    def _cast(self, input: _Tensor, dtype: Any) -> _Tensor:
        if input not in self.variables:
            raise NoRuleError("a captured tensor to convert: write tensor.to(acc.dtype)")
        if dtype not in DTYPE_NAMES:
            raise NoRuleError(f"the target {dtype}" if isinstance(dtype, torch.dtype) else _ODD)
        if dtype == torch.bool:
            return input if input.dtype == dtype else _Tensor(_float(input)("ne", 0), dtype)
        value = _float(input)
        if dtype != torch.float32:
            value = self._builder.add(Node("cast", (value.place,), dtype=DTYPE_NAMES[dtype]))
        if dtype != input.dtype:
            return _Tensor(value, dtype)
        if value is input.value:
            return input
        input.aliased = True  # torch returns the same tensor, but here only the result is rounded
        return _Tensor(value, dtype, aliased=True)

    def _assign(self, target: _Tensor, result: _Tensor) -> _Tensor:
        if target.aliased:
            raise NoRuleError("a target that a cast shares with another value")
        if (target.dtype == torch.bool) != (result.dtype == torch.bool):
            raise NoRuleError("a result of another type than its target")
        target.value = result.value
        return target


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise NoRuleError from None
    return function(*args, **kwargs)


def _on_floats(rule: rules.Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
    def convert(operand: Any) -> Any:
        if isinstance(operand, bool | torch.dtype):
            raise NoRuleError
        return _float(operand) if isinstance(operand, _Tensor) else operand

    return _call(rule, [convert(arg) for arg in args], {k: convert(v) for k, v in kwargs.items()})


def _float(operand: Any) -> Value:
    if not isinstance(operand, _Tensor):
        raise NoRuleError
    return operand.value("float") if operand.dtype == torch.bool else operand.value


def _boolean(operand: Any) -> Value:
    if not isinstance(operand, _Tensor) or operand.dtype != torch.bool:
        raise NoRuleError("an operand that is not a boolean tensor")
    return operand.value


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    floats = [x for x in operands if isinstance(x, _Tensor) and x.dtype.is_floating_point]
    if not floats:
        raise NoRuleError("no floating-point operand")
    rank = max(x.rank for x in floats)
    dtypes = {x.dtype for x in floats if x.rank == rank}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    if dtype not in DTYPE_NAMES:
        raise NoRuleError(f"a result of {dtype}")
    return dtype
