"""A call of a user's kernel, as data. Sizes and values are formulas in `rows`."""

import functools
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field

from gemmtune.core import formula
from gemmtune.core.errors import InputError
from gemmtune.core.keys import content_key
from gemmtune.core.stored import Stored

FAMILY = "user"
MAX_ARGUMENTS = 256
MAX_AXES = 16
MAX_CHARACTERS = 32_768
CPU_ELEMENTS = 1 << 24  # in all of a call's tensors, where Triton is interpreted

_PROBES = 16


@dataclass(frozen=True)
class Buffer(Stored):
    """A tensor argument. One with a `block` shape is passed as a tensor descriptor."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    strides: tuple[str, ...]
    block: tuple[int, ...] = field(default=(), compare=False)  # a config's hook may set it

    FORMAT_1_FIELDS = "block"

    def layout(self, rows: int) -> tuple[list[int], list[int]]:
        """The tensor's shape and strides at this row count."""
        names = {"rows": rows}
        numbers = [formula.evaluate(text, names) for text in (*self.shape, *self.strides)]
        if not all(type(number) is int and 0 <= number < 1 << 48 for number in numbers):
            raise InputError(f"the sizes and strides of {self.name} must be whole and at least 0")
        return numbers[: len(self.shape)], numbers[len(self.shape) :]


@dataclass(frozen=True)
class UserCall(Stored):
    """One call of a user's kernel: its name, its arguments and its grid.

    `source` is a digest of all the code that decides the kernel's results. `values` are the other
    arguments that tell sites apart, and `samples` show what the rest may be. The `grid` may also
    name a config's settings. It counts in keys through `grid_key`, which is the same however the
    grid is spelt.
    """

    kernel: str
    source: str
    has_reference: bool
    tensors: tuple[Buffer, ...]
    values: tuple[tuple[str, str], ...] = ()
    samples: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    grid: tuple[str, str, str] = field(default=("1", "1", "1"), compare=False)

    FORMAT_1_FIELDS = "values samples grid"
    grid_key: str = ""

    def __post_init__(self) -> None:
        scalars = (*self.values, *self.samples)
        if not self.tensors or len(self.tensors) + len(scalars) > MAX_ARGUMENTS:
            raise InputError(f"a kernel takes a tensor, and at most {MAX_ARGUMENTS} arguments")
        names = [*(tensor.name for tensor in self.tensors), *(name for name, _ in scalars)]
        for name in (self.kernel, *names, *(tensor.dtype for tensor in self.tensors)):
            if not name.isidentifier() or len(name) > 200:
                raise InputError(f"{name[:80]!r} is not a name")
        if len(set(names)) < len(names):
            raise InputError(f"an argument of {self.kernel} is given twice")
        if not re.fullmatch("[0-9a-f]{12}", self.source):
            raise InputError(f"{self.source[:80]!r} is not a digest of a kernel's source")
        texts = [*self.grid, *(text for _, text in scalars)]
        for tensor in self.tensors:
            if not len(tensor.block) <= len(tensor.shape) == len(tensor.strides) <= MAX_AXES:
                raise InputError(f"{tensor.name} needs a stride for each of up to {MAX_AXES} sizes")
            texts += [*tensor.shape, *tensor.strides]
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"the formulas of {self.kernel} are over {MAX_CHARACTERS} characters")
        for text in texts:
            formula.parse(text)
        for tensor in self.tensors:
            tensor.layout(1)
        object.__setattr__(self, "grid_key", _fingerprint(self.grid))

    def elements(self, rows: int) -> int:
        """How many elements the tensors span."""
        layouts = (zip(*tensor.layout(rows), strict=True) for tensor in self.tensors)
        return sum(1 + sum(max(n - 1, 0) * step for n, step in axes) for axes in layouts)

    def why_not_among(self, loaded: Collection[tuple[str, str]]) -> str | None:
        """Why no kernel with these names and sources can serve the call, or `None` if one can."""
        sources = sorted(source for name, source in loaded if name == self.kernel)
        if not sources:
            return f"no kernel {self.kernel} is loaded: name its module with --kernels"
        if self.source not in sources:
            return (
                f"the source of {self.kernel} is {self.source}, but {sources[0]} is loaded: "
                "give the tuner the job's code, and restart it"
            )
        return None

    def describe(self, rows: int | str) -> str:
        """The kernel and its first tensor, such as `kernel scale@3fa2c1 float32 96x256`."""
        first = self.tensors[0]
        shape = "x".join(size.replace("rows", str(rows)) for size in first.shape)
        return f"kernel {self.kernel}@{self.source[:6]} {first.dtype} {shape}".strip()


class _Probe(dict[str, int]):
    """Arbitrary values for a grid's names. Successive probes give fewer and larger blocks."""

    def __init__(self, number: int) -> None:
        super().__init__(rows=(1_000_003, 10_007, 101, 3)[number % 4])
        self._number = number

    def __missing__(self, name: str) -> int:
        return 1 + zlib.crc32(f"{name} {self._number}".encode()) % 7 ** (self._number // 4)


@functools.lru_cache(maxsize=1024)
def _fingerprint(grid: tuple[str, ...]) -> str:
    """A digest of a grid's values at every probe, which does not depend on how it is spelt."""

    def value(text: str, probe: _Probe) -> str:
        try:
            return repr(formula.evaluate(text, probe))
        except InputError:
            return ""

    return content_key([value(text, _Probe(n)) for n in range(_PROBES) for text in grid])[:12]
