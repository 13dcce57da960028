"""Recording what an epilogue does to the product.

This runs on every call, so it only writes things down: `lower.py` works out what they mean, once
for each tape. Dynamo traces this file as it is, so it keeps to plain Python.

A step is `(op, operands, keywords)`, and makes the next variable; the product is variable 0. An op
is a torch function or a method's name. An operand is a variable's number, or a tuple that starts
with one of the kinds below. No step holds the value of a tensor or of a run-time number.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue import lower
from gemmtune.kernels.epilogue.lower import LITERAL, NUMBER, OTHER, SYMBOL, TENSOR, Step
from gemmtune.torch_compat import dynamo_function_depth, is_static, specialized, version_of


class StopRecordingError(Exception):
    """The function needs more of the product than a proxy can give."""


class Tape:
    """The record of one call. `compiling` says that sizes and numbers may be symbolic."""

    __slots__ = (
        "captures",
        "compiling",
        "context",
        "depth",
        "device",
        "open",
        "scalars",
        "shape",
        "steps",
        "training",
        "versions",
    )

    def __init__(
        self, shape: tuple[int, ...], device: torch.device, context: lower.Context, compiling: bool
    ) -> None:
        self.shape, self.device, self.context, self.compiling = shape, device, context, compiling
        self.steps: list[Step] = []
        self.captures: list[Tensor] = []
        self.versions: list[tuple[Tensor, int]] | None = None  # noted only if this is a list
        self.scalars: list[float] = []
        self.training = torch.is_grad_enabled()
        self.depth = dynamo_function_depth() if compiling else 0
        self.open = True

    def record(self, op: Any, args: Any, kwargs: dict[str, Any] | None = None) -> "Proxy":
        if not self.open:
            raise InputError("an epilogue's value is used after it returned: return it instead")
        if self.training and (
            not torch.is_grad_enabled() or (self.compiling and dynamo_function_depth() > self.depth)
        ):
            self.stop("no_grad or an autograd.Function")  # the gradient is not that of its ops
        operands = []
        for arg in args:
            mine = type(arg) is Proxy and arg.tape is self
            operands.append(arg.variable if mine else self.operand(arg))
        keywords = tuple([(k, self.operand(v)) for k, v in kwargs.items()]) if kwargs else ()
        self.steps.append((op, tuple(operands), keywords))
        return Proxy(self, len(self.steps))

    def described(self) -> tuple[lower.Captured, ...]:
        """What lowering needs of each captured tensor, read late, when no mode slows it."""
        described = []
        for tensor in self.captures:
            dims = tensor.dim()
            stray = dims == 0 and tensor.is_cpu and self.device.type != "cpu"
            described.append((tensor.dtype, dims, stray))
        return tuple(described)

    def stop(self, op: str) -> NoReturn:
        self.steps.append((op, (), ()))
        raise StopRecordingError(op)

    def operand(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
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
        if type(arg) is Exponent:
            return LITERAL, arg.value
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
        if self.versions is not None and not tensor.is_inference():
            self.versions.append((tensor, version_of(tensor)))
        return len(self.captures) - 1


_NUMBERS: tuple[Any, ...] = (float, int, torch.SymFloat, torch.SymInt)
_FLOATS = (float, torch.SymFloat)
_LITERALS = (bool, str, torch.dtype)


class Exponent:
    """A number that shapes the graph, and so cannot be a run-time argument."""

    def __init__(self, value: float) -> None:
        self.value = specialized(value)


def _record_power(tape: Tape, op: Any, args: Any, kwargs: dict[str, Any] | None) -> "Proxy":
    if len(args) == 2 and isinstance(args[1], _NUMBERS):
        args = (args[0], Exponent(args[1]))
    elif kwargs and isinstance(kwargs.get("exponent"), _NUMBERS):
        kwargs = {**kwargs, "exponent": Exponent(kwargs["exponent"])}
    return tape.record(op, args, kwargs)


def _first_proxy(args: Any) -> "Proxy | None":
    for arg in args:
        found = _first_proxy(arg) if isinstance(arg, list | tuple) else arg
        if type(found) is Proxy:
            return found
    return None


class Proxy:
    """Stands in for the product, or for a value computed from it. It has a tensor's methods."""

    __slots__ = ("tape", "variable")

    def __init__(self, tape: Tape, variable: int) -> None:
        self.tape = tape
        self.variable = variable

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Proxy":
        proxy = args[0] if args else None
        if type(proxy) is not Proxy:
            proxy = _first_proxy([*args, *(kwargs or {}).values()])
            assert proxy is not None
        if func is torch.pow:
            return _record_power(proxy.tape, func, args, kwargs)
        return proxy.tape.record(func, args, kwargs)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.tape.shape)

    @property
    def ndim(self) -> int:
        return len(self.tape.shape)

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        tape = self.tape
        if self.variable == 0:
            return tape.context[0]
        dtype = lower.dtype_of(tuple(tape.steps[: self.variable]), tape.described(), tape.context)
        if dtype is None:
            raise StopRecordingError("dtype")
        return dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.tape.shape[dim]

    def dim(self) -> int:
        return len(self.tape.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        return self.tape.shape[0]

    def __hash__(self) -> int:
        return id(self)


def _operator(name: str) -> Callable[..., Proxy]:
    def operator(self: Proxy, other: Any) -> Proxy:
        return self.tape.record(name, (self, other))

    return operator


def _method(name: str) -> Callable[..., Proxy]:
    def method(*args: Any, **kwargs: Any) -> Proxy:
        return args[0].tape.record(name, args, kwargs)

    return method


def _power(name: str) -> Callable[..., Proxy]:
    def power(*args: Any, **kwargs: Any) -> Proxy:
        return _record_power(args[0].tape, name, args, kwargs)

    return power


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
    """Ops with no rule are recorded too, so that a branch on their result is still noticed."""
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
        makers |= {f"__{side}{op}__": _operator for side in ("", "r", "i")}
    for maker, names in (
        (_operator, "__lt__ __le__ __gt__ __ge__ __eq__ __ne__ __rpow__ __getitem__"),
        (_method, "__neg__ __pos__ __abs__ __invert__ __setitem__"),
        (_power, "pow pow_ __pow__ __ipow__"),
        (_stopper, "__iter__"),
        (_reader, "__bool__ __float__ __int__ item tolist numpy is_nonzero"),
    ):
        makers |= dict.fromkeys(names.split(), maker)
    for name, make in makers.items():
        setattr(Proxy, name, make(name))


_define_methods()
