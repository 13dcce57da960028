"""Recording what an epilogue does to the product.

This may run on every call, so it only writes things down: `lower.py` works out what they mean, once
for each tape. Dynamo traces this file as it is, so it keeps to plain Python.

A step is `(op, operands, keywords)`, and makes the next variable; the product is variable 0. An op
is a torch function or a method's name. An operand is a variable's number, or a tuple that starts
with one of the kinds below. No step holds the value of a tensor or of a run-time number, and
none holds a row count, so that one tape serves them all.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3, E5M2, LARGEST
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue import lower
from gemmtune.kernels.epilogue.axes import MAX_DIMS, ROW, MisfitError
from gemmtune.kernels.epilogue.lower import (
    FLAG,
    LITERAL,
    NUMBER,
    OTHER,
    SHAPE,
    SYMBOL,
    TENSOR,
    VARIABLES,
    Sizes,
    Step,
)
from gemmtune.kernels.epilogue.views import SLICE
from gemmtune.torch_compat import (
    any_autocast,
    dynamo_function_depth,
    is_static,
    specialized,
    surely,
    version_of,
)
from gemmtune.torch_compat.subclasses import overrides_ops

_NUMBERS: tuple[Any, ...] = (float, int, torch.SymFloat, torch.SymInt)
_FLOATS = (float, torch.SymFloat)
_SEQUENCES = (list, tuple)
_FP8_LIMITS = (LARGEST[E4M3], LARGEST[E5M2])
_LITERALS = (bool, str, torch.dtype)


class StopRecordingError(Exception):
    """The function needs more of the product than a proxy can give."""


class Tape:
    """The recording of one call. `compiling` says that sizes and numbers may be symbolic."""

    __slots__ = (
        "captures",
        "compiling",
        "context",
        "depth",
        "device",
        "offs",
        "open",
        "reads_rows",
        "scalars",
        "shape",
        "steps",
        "training",
        "versions",
        "views",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        device: torch.device,
        context: lower.Context,
        compiling: bool,
        offs: Tensor | None,
    ) -> None:
        self.offs = offs  # if they split the rows
        self.shape, self.device, self.context, self.compiling = shape, device, context, compiling
        self.steps: list[Step] = []
        self.captures: list[Tensor] = []
        self.versions: list[tuple[Tensor, int | None]] | None = None  # noted only if this is a list
        self.scalars: list[float] = []
        # Of each view: the variable before it, the one that it views, a dim and the sizes.
        self.views: list[tuple[int, int, int | None, Sequence[Any]]] = []
        self.training = torch.is_grad_enabled()
        self.depth = dynamo_function_depth() if compiling else 0
        self.open = True
        self.reads_rows = False  # whether the recording could differ at another row count

    def note_rows_read(self) -> None:
        if not self.compiling:
            self.reads_rows = True

    def record(self, op: Any, args: Any, kwargs: dict[str, Any] | None = None) -> "Proxy":
        """Record a step whose numbers are run-time arguments, and return its result."""
        self._check()
        operands = []
        for arg in args:
            mine = type(arg) is Proxy and arg.tape is self
            operands.append(arg.variable if mine else self.operand(arg))
        keywords = tuple([(k, self.operand(v)) for k, v in kwargs.items()]) if kwargs else ()
        self.steps.append((op, tuple(operands), keywords))
        return Proxy(self, len(self.steps))

    def _check(self) -> None:
        """Stop if the tape is closed, or if the grad mode or autocast has changed."""
        if not self.open:
            raise InputError("an epilogue's value is used after it returned: return it instead")
        if self.training and (
            not torch.is_grad_enabled() or (self.compiling and dynamo_function_depth() > self.depth)
        ):
            self.stop("no_grad or an autograd.Function")  # the gradient is not that of its ops
        if self.context.autocast != autocast_on(self.device):
            self.stop("a change of autocast")

    def record_shaped(self, op: str, args: Any, kwargs: dict[str, Any] | None = None) -> "Proxy":
        """Record a step that depends on shapes, so that its numbers are part of the graph."""
        self._check()
        if not self.context.n:
            n = specialized(self.shape[-1]) if self.compiling else self.shape[-1]
            if len(self.shape) > MAX_DIMS or n == 0:
                self.stop(op)
            old = self.context
            self.context = lower.Context(old.dtype, old.dims, old.default_dtype, old.autocast, n)
        operands: list[Any] = []
        for arg in args:
            if type(arg) is Proxy and arg.tape is self:
                operands.append(arg.variable)
            else:
                is_plain = type(arg) is int and not self.compiling
                operands.append((LITERAL, arg) if is_plain else self._fixed(arg))
        keywords = tuple([(k, self._fixed(v)) for k, v in kwargs.items()]) if kwargs else ()
        self.steps.append((op, tuple(operands), keywords))
        return Proxy(self, len(self.steps))

    def _fixed(self, arg: Any) -> Any:
        """Encode an argument of a step that depends on shapes."""
        if type(arg) is Fixed:
            return arg.kind, arg.value
        if _is_tensor(arg):
            return self.operand(arg)
        if isinstance(arg, _SEQUENCES) and len(arg) > 0 and _is_tensor(arg[0]):
            if all(type(item) is Proxy and item.tape is self for item in arg):
                return VARIABLES, tuple([item.variable for item in arg])
            return OTHER, "an argument that is not computed from the product"
        return (FLAG, arg) if type(arg) is bool else (LITERAL, self._literal(arg))

    def _literal(self, arg: Any) -> Any:
        if arg is None or arg is Ellipsis or (type(arg) is int and not self.compiling):
            return arg
        if isinstance(arg, slice):
            return SLICE, self._literal(arg.start), self._literal(arg.stop), self._literal(arg.step)
        if isinstance(arg, _SEQUENCES):
            return tuple([self._literal(item) for item in arg])
        if isinstance(arg, _LITERALS) and type(arg) is not bool:
            return arg
        if type(arg) is bool or not isinstance(arg, _NUMBERS):
            self.stop("indexing by a tensor" if _is_tensor(arg) else "an argument that is no size")
        return specialized(arg)

    def sizes(self, sizes: Sequence[Any], axis: int) -> "Fixed":
        """Encode a view's sizes from the product's `axis` on, with row counts as shares."""
        shape = self.shape
        if not self.compiling and axis == -2 and len(sizes) > 1 and sizes[0] in (-1, shape[-2]):
            first = -1 if sizes[0] == -1 else (1, (-2,), shape[-2] == 1)  # the usual two, quickly
            self.reads_rows |= first != -1
            return Fixed(SHAPE, (first, *self._literal(sizes[1:])))
        self.note_rows_read()
        found: list[Any] = []
        for i, size in enumerate(sizes):
            share = None
            counts_rows = axis < -1 and i + 1 < len(sizes) and isinstance(size, _NUMBERS)
            if counts_rows and not _is_one_group(size, sizes[i + 1], shape[axis]):
                exact = len(found) > 0 and found[-1] == -1
                share = _share(size, shape[axis], sizes[i + 1], exact)
                axes: tuple[int, ...] = (axis,)
                if share is None and axis < -2 and surely(size == math.prod(shape[axis:-1])):
                    share, axes = 1, tuple(range(axis, -1))
                axis = axes[-1] + 1
            found.append(self._literal(size) if share is None else (share, axes, surely(size == 1)))
        return Fixed(SHAPE, tuple(found))

    def note_view(self, viewed: Any, dim: int | None, sizes: Sequence[Any]) -> None:
        if not self.compiling and type(viewed) is Proxy:
            self.views.append((len(self.steps), viewed.variable, dim, sizes))

    def check_views(self) -> None:
        """Raise for a view that torch would refuse, which lowering cannot tell without rows."""
        for last, variable, dim, sizes in self.views:
            try:  # after an op with no rule, no shape can be trusted
                _, shape = Proxy(self, last).shape, Proxy(self, variable).shape
            except StopRecordingError:
                return
            if any(type(size) is not int for size in sizes) or (dim or 0) >= len(shape):
                return
            whole = math.prod(shape) if dim is None else shape[dim]
            known = math.prod(size for size in sizes if size != -1)
            if whole % max(known, 1) if -1 in sizes else whole != known:
                viewed = list(shape) if dim is None else f"{whole} rows"
                raise MisfitError(
                    f"the epilogue views {viewed} as {list(sizes)}, but those groups do not divide "
                    "it: choose a divisor, or pad the operands"
                )

    def described(self) -> lower.Description:
        """Describe the call for lowering. It is done late, when no mode slows it."""
        described = []
        for tensor in self.captures:
            dims = tensor.dim()
            stray = dims == 0 and tensor.is_cpu and self.device.type != "cpu"
            varies = tuple([not surely(s == 1) for s in tensor.shape]) if self.context.n else None
            described.append((tensor.dtype, dims, stray, varies))
        return (*self.context,), tuple(described)

    def stop(self, op: str) -> NoReturn:
        self.steps.append((op, (), ()))
        raise StopRecordingError(op)

    def operand(self, arg: Any) -> Any:
        """Encode an argument, and keep it if it is a tensor or a number."""
        if isinstance(arg, Tensor):
            if overrides_ops(arg):
                return OTHER, "a tensor subclass among its arguments"
            return TENSOR, self._capture(arg)
        if isinstance(arg, _NUMBERS) and not isinstance(arg, bool):
            is_float = isinstance(arg, _FLOATS)
            if self.compiling and not is_static(arg):
                # An op's float argument would cost a recompile for each value.
                held = torch.ones((), dtype=torch.float32, device=self.device) * arg
                return SYMBOL, self._capture(held), is_float
            self.scalars.append(float(arg))
            return NUMBER, len(self.scalars) - 1, is_float
        if type(arg) is Proxy:
            if arg.tape is not self:
                return OTHER, "a value of another epilogue"
            return arg.variable
        if type(arg) is Fixed:
            return arg.kind, arg.value
        if arg is None or isinstance(arg, _LITERALS):
            return LITERAL, arg
        if isinstance(arg, torch.device) and arg == self.device:
            return LITERAL, None
        return OTHER, "an argument that is no tensor or number"

    def _capture(self, tensor: Tensor) -> int:
        for index, known in enumerate(self.captures):
            if known is tensor:
                return index
        self.captures.append(tensor)
        if self.versions is not None:
            self.versions.append((tensor, version_of(tensor)))
        return len(self.captures) - 1


class Fixed:
    """An operand that shapes the graph, and so cannot be a run-time argument."""

    def __init__(self, kind: str, value: Any) -> None:
        self.kind, self.value = kind, value


def autocast_on(device: torch.device) -> str:
    """The device's type if autocast is on for it, and otherwise ""."""
    kind = device.type if any_autocast() else ""
    return kind if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else ""


def sizes_at(sizes: Sizes, shape: Sequence[int]) -> list[int]:
    """Evaluate lowering's sizes for a product of this shape."""
    found = []
    for numerator, denominator, axes in sizes:
        for axis in axes:
            numerator = numerator * shape[axis]
        found.append(numerator // denominator if denominator > 1 else numerator)
    return found


def _is_tensor(arg: Any) -> bool:
    return type(arg) is Proxy or isinstance(arg, Tensor)


def _is_one_group(size: Any, following: Any, whole: Any) -> bool:
    """Whether a view starts with (1, M), where M is no size that a group could have."""
    if (
        not isinstance(following, _NUMBERS)
        or not surely(size == 1)
        or not surely(following == whole)
    ):
        return False
    return not is_static(whole) or whole & (whole - 1) != 0


def _share(size: Any, whole: Any, following: Any, exact: bool) -> int | None:
    """How many times `size` goes into a leading axis. It adds no guard to a compiled graph."""
    if surely(size == whole):
        return 1
    if exact or surely(size <= 0):
        return None
    if is_static(size) and is_static(whole):
        return specialized(whole // size) if whole % size == 0 and whole > 0 else None
    if isinstance(following, _NUMBERS) and is_static(following) and following > 0:
        return specialized(following) if surely(size == whole // following) else None
    return None


def _record_view(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> "Proxy":
    sizes = args[1] if len(args) == 2 and isinstance(args[1], _SEQUENCES) else args[1:]
    if kwargs or not sizes or isinstance(sizes[0], torch.dtype):
        return tape.record_shaped(op, args, kwargs)
    tape.note_view(args[0], None, sizes)
    return tape.record_shaped(op, (args[0], tape.sizes(sizes, -len(tape.shape))))


def _record_unflatten(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> "Proxy":
    if len(args) == 3 and type(args[1]) is int and 0 <= args[1] < len(tape.shape) - 1:
        tape.note_view(args[0], args[1], args[2])
        args = (args[0], args[1], tape.sizes(args[2], args[1] - len(tape.shape)))
    return tape.record_shaped(op, args, kwargs)


def _record_clamp(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> "Proxy":
    """Record a clamp. A bound that is fp8's own is a constant, so that a kernel may drop it."""

    def known(arg: Any) -> Any:
        is_limit = (
            type(arg) in (int, float)
            and (not tape.compiling or is_static(arg))
            and abs(arg) in _FP8_LIMITS
        )
        return Fixed(LITERAL, float(specialized(arg))) if is_limit else arg

    kwargs = {key: known(arg) for key, arg in kwargs.items()} if kwargs else None
    return tape.record(op, [known(arg) for arg in args], kwargs)


def _record_halves(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Record an op that gives two halves, as one step for each."""
    first = tape.record_shaped(op, (args[0], 0, *args[1:]), kwargs)
    _, operands, keywords = tape.steps[-1]
    tape.steps.append((op, (operands[0], (LITERAL, 1), *operands[2:]), keywords))
    return first, Proxy(tape, len(tape.steps))


class _Extremes:
    """What `max` or `min` returns along a dimension. No kernel has the indices."""

    def __init__(self, values: "Proxy") -> None:
        self.values = values

    @property
    def indices(self) -> NoReturn:
        self.values.tape.stop("the indices of max or min")

    def __getitem__(self, index: int) -> Any:
        return self.values if index == 0 else self.indices

    def __iter__(self) -> Any:
        return iter((self.values, _Unusable()))


class _Unusable:
    """Stands in for indices that are unpacked, and usually ignored."""

    def __bool__(self) -> NoReturn:
        raise StopRecordingError("indices")

    def __eq__(self, other: object) -> NoReturn:
        raise StopRecordingError("indices")


def _record_extreme(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Record `max` or `min`, which is pointwise or a reduction according to its arguments."""
    others = [*args[1:], *(kwargs or {}).values()]
    if any(_is_tensor(other) for other in others):
        return tape.record(op, args, kwargs)
    values = tape.record_shaped("a" + op, args, kwargs)
    return _Extremes(values) if others else values


def _record_power(tape: Tape, op: str, args: Any, kwargs: dict[str, Any] | None) -> "Proxy":
    """Record a power. An exponent that is a number is part of the graph."""
    if len(args) == 2 and isinstance(args[1], _NUMBERS):
        args = (args[0], Fixed(LITERAL, specialized(args[1])))
    elif kwargs and isinstance(kwargs.get("exponent"), _NUMBERS):
        kwargs = {**kwargs, "exponent": Fixed(LITERAL, specialized(kwargs["exponent"]))}
    return tape.record(op, args, kwargs)


# The ops that are not recorded by `Tape.record`.
_RECORDERS: dict[str, Callable[..., Any]] = {
    name: recorder
    for recorder, names in (
        (Tape.record_shaped, "view_as reshape_as flatten unsqueeze squeeze __getitem__ select"),
        (Tape.record_shaped, "narrow stack cat concat concatenate glu"),
        (Tape.record_shaped, "sum prod mean amax amin var std"),
        (_record_view, "view reshape"),
        (_record_unflatten, "unflatten"),
        (_record_halves, "chunk split unbind"),
        (_record_extreme, "max min"),
        (_record_clamp, "clamp clip"),
        (_record_power, "pow pow_ __pow__ __ipow__"),
    )
    for name in names.split()
}
_FUNCTION_NAMES = {
    getattr(torch, name): name
    for name in _RECORDERS
    if not name.startswith("_") and hasattr(torch, name)
} | {torch.nn.functional.glu: "glu"}


def first_proxy(args: Any) -> "Proxy | None":
    for arg in args:
        found = first_proxy(arg) if isinstance(arg, list | tuple) else arg
        if type(found) is Proxy:
            return found
    return None


class Proxy:
    """Stands in for the product, or for a value computed from it. It has a tensor's methods."""

    __slots__ = ("tape", "variable")
    __array_ufunc__ = None  # so that `np.sqrt(2) * acc` is left to `__rmul__`

    def __init__(self, tape: Tape, variable: int) -> None:
        self.tape = tape
        self.variable = variable

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        proxy = args[0] if args else None
        if type(proxy) is not Proxy:
            proxy = first_proxy([*args, *(kwargs or {}).values()])
            assert proxy is not None
        if func in _FUNCTION_NAMES:
            name = _FUNCTION_NAMES[func]
            return _RECORDERS[name](proxy.tape, name, args, kwargs)
        return proxy.tape.record(func, args, kwargs)

    @property
    def shape(self) -> torch.Size:
        self.tape.note_rows_read()
        return self._shape()

    def _shape(self) -> torch.Size:
        tape = self.tape
        if self.variable == 0 or not tape.context.n:
            return torch.Size(tape.shape)
        _, sizes = self._kind()
        if sizes is None:
            raise StopRecordingError("shape")
        return torch.Size(sizes_at(sizes, tape.shape))

    @property
    def ndim(self) -> int:
        return len(self._shape())

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        tape = self.tape
        if self.variable == 0:
            return tape.context.dtype
        dtype, _ = self._kind()
        if dtype is None:
            raise StopRecordingError("dtype")
        return dtype

    def _kind(self) -> tuple[torch.dtype | None, Sizes | None]:
        tape = self.tape
        return lower.kind_of(tuple(tape.steps[: self.variable]), tape.described())

    def size(self, dim: int | None = None) -> Any:
        if dim is None or self.tape.compiling:
            return self.shape if dim is None else self.shape[dim]
        shape = self._shape()
        size, axes = shape[dim], [dim % len(shape) - len(shape)]
        if self.variable and self.tape.context.n and (sizes := self._kind()[1]):
            axes = list(sizes[dim][2])  # of the product, which this size is made of
        if ROW in axes:
            self.tape.note_rows_read()
        return size

    def dim(self) -> int:
        return len(self._shape())

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)


def _method(name: str) -> Callable[..., Any]:
    record = _RECORDERS.get(name, Tape.record)

    def method(*args: Any, **kwargs: Any) -> Any:
        return record(args[0].tape, name, args, kwargs)

    return method


def _stopper(name: str) -> Callable[..., NoReturn]:
    def stopper(self: Proxy, *args: Any, **kwargs: Any) -> NoReturn:
        self.tape.stop(name)

    return stopper


def _reader(name: str) -> Callable[..., NoReturn]:
    def reader(self: Proxy, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f"the epilogue reads the product's values in Python ({name}), as a data-dependent "
            "branch does: use torch.where instead"
        )

    return reader


_BINARY = "add sub mul truediv floordiv mod matmul and or xor"
_QUESTIONS = "stride storage_offset numel nelement ndimension element_size data_ptr get_device"


def _define_methods() -> None:
    """Give `Proxy` a tensor's methods, even those with no rule, so that a branch is noticed."""
    makers: dict[str, Callable[[str], Any]] = {}
    for name in dir(Tensor):
        if name.startswith("_") or name in vars(Proxy):
            continue
        if inspect.isdatadescriptor(inspect.getattr_static(Tensor, name)):
            makers[name] = lambda name: property(_stopper(name))
        else:
            asks = name.startswith("is_") or name in _QUESTIONS.split()
            makers[name] = _stopper if asks else _method
    for op in _BINARY.split():
        makers |= {f"__{side}{op}__": _method for side in ("", "r", "i")}
    for maker, names in (
        (_method, "__lt__ __le__ __gt__ __ge__ __eq__ __ne__ __pow__ __rpow__ __ipow__"),
        (_method, "__neg__ __pos__ __abs__ __invert__ __getitem__ __setitem__"),
        (_stopper, "__iter__"),
        (_reader, "__bool__ __float__ __int__ item tolist numpy is_nonzero"),
    ):
        makers |= dict.fromkeys(names.split(), maker)
    for name, make in makers.items():
        setattr(Proxy, name, make(name))


_define_methods()
