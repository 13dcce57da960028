"""The site of one call of a user's kernel.

One call does not show which of its numbers vary, so that is inferred. A wrong guess is harmless:
at the call's own row count, the site's formulas always give that very call.
"""

import functools
import numbers
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.user_call import Buffer, UserCall
from gemmtune.kernels.user.definition import Arguments, Definition
from gemmtune.kernels.user.grid import trace_grid
from gemmtune.kernels.user.source import is_constexpr

# What a launch may set besides arguments. Others, such as `extern_libs`, name files.
OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"),
    *("launch_cooperative_grid", "launch_pdl", "debug", "sanitize_overflow"),
)
FEW_ROWS = 4  # too many numbers are a multiple of this few by chance


class _Size(NamedTuple):
    """A size that equals `factor * rows ** power`."""

    factor: int
    power: int = 0

    def times(self, other: "_Size") -> "_Size":
        return _Size(self.factor * other.factor, self.power + other.power)

    def __str__(self) -> str:
        factor = [] if self.factor == 1 and self.power else [str(self.factor)]
        return "*".join(factor + ["rows"] * self.power)


def is_descriptor(value: Any) -> bool:
    return type(value).__module__ == "triton.tools.tensor_descriptor"


def site_of(definition: Definition, arguments: Arguments, grid: Any) -> tuple[Site, int]:
    """A call's site and row count. Raises `UnsupportedError` if data cannot describe the call."""
    for name in arguments:
        if name not in definition.arg_names and name not in OPTIONS:
            raise UnsupportedError(f"it is launched with the option {name}")
    ordered = {n: arguments[n] for n in (*definition.arg_names, *OPTIONS) if n in arguments}
    tensors = {n: v for n, v in ordered.items() if isinstance(v, Tensor) or is_descriptor(v)}
    if not tensors:
        raise UnsupportedError("it takes no tensor")
    sizes = _Sizes([tuple(tensor.shape) for tensor in tensors.values()])
    buffers = tuple(sizes.buffer(name, tensor) for name, tensor in tensors.items())
    values: list[tuple[str, str]] = []
    samples: list[tuple[str, str]] = []
    for name, value in ordered.items():
        if name not in tensors:
            text = sizes.spell(value)
            matters = name in definition.key or name in definition.constexprs or name in OPTIONS
            is_free = isinstance(value, numbers.Real) and not sizes.explains(value)
            (samples if is_free and not matters else values).append((name, text))
    meta = _defaults(definition) | arguments
    formulas = trace_grid(grid, meta, definition.settings, sizes.spell_in_grid)
    head = definition.name, definition.source, definition.reference is not None
    return _site(head, buffers, tuple(values), tuple(samples), formulas), sizes.rows


@functools.lru_cache(maxsize=1024)
def _site(head: tuple[str, str, bool], *parts: Any) -> Site:
    """One object for each site, so that it is checked, and its key worked out, once."""
    return Site.of_call(UserCall(*head, *parts))


def _defaults(definition: Definition) -> Arguments:
    defaults = definition.function.__defaults__ or ()
    return dict(zip(reversed(definition.arg_names), reversed(defaults), strict=False))


class _Sizes:
    """Infers which numbers of a call depend on its rows, and writes them as formulas.

    The rows are the first tensor's largest size, leaving out its last if it has several.
    """

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        first = next((shape for shape in shapes if shape), (1,))
        self.rows = max(first[:-1] or first)
        if not 1 <= self.rows <= MAX_SIZE:
            raise UnsupportedError(f"it has {self.rows} rows")
        self._static: set[int] = set()
        self._varying: dict[int, _Size] = {}
        self._note_products([self._size(size) for size in first])

    def buffer(self, name: str, value: Any) -> Buffer:
        """Describe a tensor argument, and remember its sizes and strides."""
        tensor = value.base if is_descriptor(value) else value
        strides = value.strides if is_descriptor(value) else value.stride()
        shape = [self._size(size) for size in value.shape]
        steps = [_Size(stride) for stride in strides]
        order = sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis))
        spans: dict[int, _Size] = {}  # of the axes inside this one
        for axis in order:
            steps[axis] = spans.get(strides[axis], steps[axis])
            spans[strides[axis] * value.shape[axis]] = steps[axis].times(shape[axis])
        self._note_products(shape)
        for size in (*shape, *steps):
            if size.power:
                self._varying.setdefault(size.factor * self.rows**size.power, size)
            else:
                self._static.add(size.factor)
        block = tuple(value.block_shape) if is_descriptor(value) else ()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Buffer(name, dtype, tuple(map(str, shape)), tuple(map(str, steps)), block)

    def explains(self, value: Any) -> bool:
        """Whether a number is a flag, or follows from the tensors' shapes."""
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            return isinstance(value, bool)
        return self._number(int(value)).power > 0 or (int(value) > 1 and value in self._static)

    def spell(self, value: Any) -> str:
        """The formula for an argument that is not a tensor."""
        kind = type(value)
        if value is None or kind in (bool, str):
            return repr(value)
        if isinstance(value, numbers.Integral):
            return str(self._number(int(value)))
        if isinstance(value, numbers.Real):
            return repr(float(value))
        if isinstance(value, tuple):
            return "(" + "".join(f"{self.spell(item)}, " for item in value) + ")"
        if is_constexpr(value):
            return self.spell(value.value)
        if kind.__module__.startswith("triton.") and kind.__name__ == "dtype":
            return f"dtype({value.name!r})"
        raise UnsupportedError(f"it is passed a {kind.__name__}, which data cannot describe")

    def spell_in_grid(self, value: Any) -> str:
        """`spell`, which also knows `-(-n // block)` and `(n - 1) // block + 1` for rounding up."""
        if type(value) is int and self.rows > FEW_ROWS and not self.explains(value):
            if value < 0:
                return f"-({self.spell_in_grid(-value)})"
            if (size := self._size(value + 1)).power:
                return f"{size} - 1"
        return self.spell(value)

    def _size(self, size: int) -> _Size:
        """A tensor's size in terms of the rows, if it matches one that is known to vary."""
        if size == self.rows > 1:
            return _Size(1, 1)
        return _Size(size) if size in self._static else self._varying.get(size, _Size(size))

    def _number(self, value: int) -> _Size:
        """An integer argument in terms of the rows. Any small multiple of them is taken to vary."""
        size, rows = self._size(value), self.rows
        if size.power or value in self._static or rows <= FEW_ROWS or value % rows:
            return size
        return _Size(value // rows, 1) if 0 < value <= max(self._varying) else size

    def _note_products(self, shape: list[_Size]) -> None:
        """Remember the products of neighbouring sizes that vary, such as the count of elements."""
        for start in range(len(shape)):
            product = _Size(1)
            for size in shape[start:]:
                product = product.times(size)
                if product.power:
                    self._varying.setdefault(product.factor * self.rows**product.power, product)
