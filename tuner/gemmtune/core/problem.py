"""What gets tuned: sites, problems, loads and tasks."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

from gemmtune.core.buckets import bucket_of
from gemmtune.core.dtypes import E4M3, FP4, ITEM_BYTES, InputDtype
from gemmtune.core.epilogue import WHOLE, Capture, Epilogue, Output, blocks_in
from gemmtune.core.errors import InputError
from gemmtune.core.keys import content_key
from gemmtune.core.scaling import MX_BLOCK, Scaling, ValueDtype
from gemmtune.core.stored import Stored
from gemmtune.core.user_call import UserCall

MAX_SIZE = 1 << 30  # of one dimension
MAX_GROUPS = 1 << 16
SUM_ROWS = 8  # the biases' sums are products, with the least size that keeps them aligned
MAX_LOADS = 8
PADDED_ROWS = 16

# dense     [M, K] x [K, N]       -> [M, N]
# batched   [G, M, K] x [G, K, N] -> [G, M, N]
# ragged_m  [M, K] x [G, K, N]    -> [M, N]      offsets split M: forward and dgrad
# ragged_n  [G, M, K] x [K, N]    -> [M, N]      offsets split N
# ragged_k  [M, K] x [K, N]       -> [G, M, N]   offsets split K: wgrad
Form = Literal["dense", "batched", "ragged_m", "ragged_n", "ragged_k"]
Axis = Literal["m", "n", "k"]


def row_axis(form: Form, a_major: str, b_major: str) -> Axis:
    """The axis that counts tokens, and so changes from call to call.

    It is the ragged one, if any. A plain GEMM laid out like a weight gradient, `x.T @ dy`, has its
    tokens on K.
    """
    if form == "ragged_n":
        return "n"
    if form == "ragged_k" or (form != "ragged_m" and a_major == "m" and b_major == "n"):
        return "k"
    return "m"


@dataclass(frozen=True)
class Site(Stored):
    """A GEMM in a program. The size on its row axis is `None`; the other two are static.

    An operand's major axis is the one with stride 1: weights stored [N, K] have `b_major="k"`.
    `aligned` says that all pointers and outer strides, of captured tensors too, are multiples of
    16 bytes.

    With a `top_k`, the `routed` operand holds tokens, each of which stands for that many rows. They
    lie along M of `a` or, in a weight gradient, along K of either operand. A kernel reads them
    through the routing, or after a pass that copies them to their rows. With `shares_pass`, another
    GEMM reads the same copies, so the pass counts half when candidates are compared.

    An operand with a scaling is quantised, and comes with scales. `dtype` is that of an operand
    with none or, if both have one, of their values. With `b_pair`, `b` comes as two tensors, which
    are its halves along that axis: the weights of the gate and of the up projection.

    Under expert parallelism, about one in `ep_size` of a ragged site's rows belongs to a group, and
    the rest are padding. That decides which kernel is fastest, and never what it computes.

    A `padded` site stands for a call of ATen's FP8 op with offsets along K or N. That op asserts on
    the device unless the groups are padded to `PADDED_ROWS`, so only there may the library call it.
    With `fast_accum`, that call let the whole sum stay in the tensor cores.

    A user's kernel is a site with a `call`. Its other fields stand for one column of rows.
    """

    form: Form
    dtype: InputDtype
    m: int | None
    n: int | None
    k: int | None
    groups: int = 1
    a_major: Literal["k", "m"] = "k"
    b_major: Literal["k", "n"] = "k"
    aligned: bool = True
    epilogue: Epilogue | None = None
    top_k: int = 0
    call: UserCall | None = None
    a_scaling: Scaling | None = None
    b_scaling: Scaling | None = None
    b_pair: Literal["n", "k"] | None = None
    ep_size: int = 1
    routed: Literal["a", "b"] = "a"
    shares_pass: bool = False
    padded: bool = False
    fast_accum: bool = False

    FORMAT_1_FIELDS = "groups a_major b_major aligned epilogue top_k call"

    @classmethod
    def of_call(cls, call: UserCall) -> "Site":
        return cls("dense", "float32", None, 1, 1, call=call)

    def __post_init__(self) -> None:
        for name, choices in (
            ("form", get_args(Form)),
            ("dtype", get_args(InputDtype)),
            ("a_major", ("k", "m")),
            ("b_major", ("k", "n")),
            ("routed", ("a", "b")),
        ):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}: use {', '.join(choices)}")
        for axis in "mnk":
            size = getattr(self, axis)
            if axis == self.row_axis:
                if size is not None:
                    raise InputError(f"{axis} counts this site's rows: leave it null")
            elif size is None or not 1 <= size <= MAX_SIZE:
                raise InputError(f"{axis} is {size}: it must be from 1 to {MAX_SIZE}")
        most = 1 if self.form == "dense" else MAX_GROUPS
        if not 1 <= self.groups <= most:
            raise InputError(f"groups is {self.groups}: a {self.form} site has 1 to {most}")
        if self.call and (self.form, self.n, self.k, self.epilogue) != ("dense", 1, 1, None):
            raise InputError("a site with a call is dense, with n and k of 1 and no epilogue")
        most = MAX_GROUPS if self.ragged else 1
        if not 1 <= self.ep_size <= most:
            raise InputError(f"ep_size is {self.ep_size}: a {self.form} site has 1 to {most}")
        self._check_routing()
        if self.a_scaling and self.b_scaling and self.dtype != self.a_scaling.values:
            raise InputError(f"dtype is {self.dtype}, but both operands are scaled: use {E4M3}")
        if self.packed or (self.a_scaling and self.a_scaling.packed):
            self._check_packed()
        if self.padded and (self.form not in ("ragged_k", "ragged_n") or self.dtype != E4M3):
            raise InputError("only an FP8 site whose offsets split K or N can be padded")
        if self.fast_accum and not self.padded:
            raise InputError("only a padded site can have fast_accum")
        if self.b_pair is not None:
            self._check_pair(self.b_pair)
        if self.epilogue:
            self._check_epilogue(self.epilogue)

    def _check_routing(self) -> None:
        along_m = (self.form, self.a_major) == ("ragged_m", "k")
        along_k = (self.form, self.a_major, self.b_major) == ("ragged_k", "m", "n")
        most = MAX_GROUPS if along_m or (along_k and not self.scaled) else 0
        if not 0 <= self.top_k <= most:
            raise InputError(f"top_k is {self.top_k}: this site gathers 0 to {most} rows a token")
        if self.routed == "b" and not (self.top_k and along_k):
            raise InputError("b is routed only in a weight gradient that gathers its tokens")
        if self.shares_pass and not self.top_k:
            raise InputError("this site gathers no tokens, so it has no pass to share")
        if self.top_k and self.a_scaling and self.a_scaling.outer not in (1, WHOLE):
            raise InputError("tokens are gathered one by one, so give each its own scales")

    def _check_packed(self) -> None:
        if self.a_scaling or self.dtype == E4M3 or self.form in ("ragged_n", "ragged_k"):
            raise InputError("only b can be MXFP4, where a is not quantised and offsets split M")
        assert self.b_scaling is not None
        axis = "k" if self.b_scaling.depth == MX_BLOCK else "n"
        if axis != self.b_major:
            raise InputError(f"b's MXFP4 blocks lie along {axis}, so b_major must be {axis!r}")
        multiple = MX_BLOCK << (self.b_pair == axis)
        if (size := getattr(self, axis)) % multiple:
            raise InputError(f"{axis} is {size}, but MXFP4 needs a multiple of {multiple}")

    def _check_pair(self, axis: str) -> None:
        axes = {"ragged_m": ("n", "k"), "dense": ("n",)}.get(self.form, ())
        if axis not in axes or self.row_axis != "m" or getattr(self, axis) % 2:
            raise InputError(
                f"b_pair is {axis!r}: a ragged_m site can halve an even n or k, and a dense one n"
            )
        if axis == "n" and self.graph.gate != "concatenated":
            raise InputError("b is a pair along n, so the epilogue needs a concatenated gate")

    def _check_epilogue(self, graph: Epilogue) -> None:
        if self.form != "ragged_m" and any(capture.per_group for capture in graph.captures):
            raise InputError(f"a {self.form} site has no rows in groups to capture a tensor for")
        pairs = (2 if graph.gate else 1) * (2 if any(o.dtype == FP4 for o in graph.outputs) else 1)
        if self.n is None and graph.pairs_columns:
            raise InputError("the offsets split N, so the epilogue cannot take or make its halves")
        if (self.n or 0) % pairs:
            raise InputError(f"n is {self.n}, but this epilogue needs a multiple of {pairs}")

    @cached_property
    def key(self) -> str:
        return content_key(self)

    @property
    def ragged(self) -> bool:
        return self.form.startswith("ragged")

    @property
    def op(self) -> str:
        return "grouped_mm" if self.ragged else "mm"

    @property
    def row_axis(self) -> Axis:
        """The axis whose size changes from call to call."""
        return row_axis(self.form, self.a_major, self.b_major)

    @property
    def a_dtype(self) -> InputDtype:
        return "float8_e4m3fn" if self.a_scaling else self.dtype

    @property
    def b_dtype(self) -> InputDtype | ValueDtype:
        return self.b_scaling.values if self.b_scaling else self.dtype

    @property
    def scaled(self) -> bool:
        return self.a_scaling is not None or self.b_scaling is not None

    @property
    def packed(self) -> bool:
        """Whether `b` is in MXFP4. The site's sizes count values, and its tensor's count items."""
        return self.b_scaling is not None and self.b_scaling.packed

    @property
    def b_value_bytes(self) -> float:
        """The bytes of one of `b`'s values, without its scale."""
        return 0.5 if self.packed else ITEM_BYTES[self.b_dtype]

    @property
    def product_dtype(self) -> InputDtype:
        """The dtype of `a @ b` where the site has no epilogue."""
        return "bfloat16" if self.dtype == E4M3 else self.dtype

    @property
    def graph(self) -> Epilogue:
        """The site's epilogue, or the identity if it has none."""
        return self.epilogue or Epilogue.identity(self.product_dtype)

    @property
    def token_width(self) -> int:
        """The length of a token in the routed operand."""
        width = self.k if self.form == "ragged_m" else self.m if self.routed == "a" else self.n
        assert width is not None
        return width

    @property
    def on_rows(self) -> "Site":
        """The site of the same product, once a pass has copied its tokens to their rows."""
        return replace(self, top_k=0, routed="a", shares_pass=False)

    def sizes(self, rows: int) -> tuple[int, int, int]:
        """M, N and K at this row count."""
        return self.m or rows, self.n or rows, self.k or rows

    def live_rows(self, rows: int) -> int:
        """How many of these rows are expected to belong to a group."""
        return -(-rows // self.ep_size)

    def describe(self, rows: int | str = "*") -> str:
        """The site in one line for people, such as `ragged_m bfloat16 96x2816x2048 g64 kk`."""
        if self.call:
            return self.call.describe(rows)
        words = [self.form, self.dtype, "x".join(str(s or rows) for s in (self.m, self.n, self.k))]
        if self.form != "dense":
            words.append(f"g{self.groups}")
        words.append(self.a_major + self.b_major)
        if not self.aligned:
            words.append("unaligned")
        for name, scaling in (("a", self.a_scaling), ("b", self.b_scaling)):
            if scaling:
                words.append(f"{name}_scale:{scaling.describe()}")
        if self.b_pair:
            words.append(f"pair:{self.b_pair}")
        if self.top_k:
            words.append(f"gather{'_b' * (self.routed == 'b')}:{self.top_k}")
        if self.shares_pass:
            words.append("shared")
        if self.ep_size > 1:
            words.append(f"ep:{self.ep_size}")
        if self.padded:
            words.append("padded" + " fast" * self.fast_accum)
        if self.epilogue:
            words.append(f"epilogue:{content_key(self.epilogue)[:6]}")
        return " ".join(words)


@dataclass(frozen=True)
class Problem:
    """A site at one bucket of its row count."""

    site: Site
    bucket: int

    def __post_init__(self) -> None:
        if not 1 <= self.bucket <= MAX_SIZE or self.bucket != bucket_of(self.bucket):
            raise InputError(f"{self.bucket} is not a bucket of 1 to {MAX_SIZE} rows")

    @classmethod
    def at(cls, site: Site, rows: int) -> "Problem":
        return cls(site, bucket_of(rows))

    @cached_property
    def key(self) -> str:
        return content_key(self)


@dataclass(frozen=True)
class Load:
    """The row count that the host sees and, at a ragged site, each group's share of it.

    The sizes may sum to less than `rows`: the rest is padding that no kernel computes.
    """

    rows: int
    sizes: tuple[int, ...] = ()
    origin: Literal["synthetic", "imported", "observed"] = field(default="synthetic", compare=False)
    weight: float = field(default=1.0, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.rows <= MAX_SIZE:
            raise InputError(f"the row count is {self.rows}: it must be from 0 to {MAX_SIZE}")
        if min(self.sizes, default=0) < 0 or sum(self.sizes) > self.rows:
            raise InputError(f"group sizes must be at least 0 and sum to at most {self.rows} rows")
        if not 0 < self.weight < math.inf:
            raise InputError(f"a load's weight must be positive, not {self.weight}")

    @cached_property
    def key(self) -> str:
        return content_key(self)

    @property
    def live_rows(self) -> int:
        """The rows that belong to a group, and so are computed."""
        return sum(self.sizes) if self.sizes else self.rows

    @property
    def offsets(self) -> list[int]:
        """Cumulative group ends, as `grouped_mm` takes them."""
        return list(itertools.accumulate(self.sizes))

    def padded(self) -> "Load":
        """The nearest load of this bucket whose groups are multiples of `PADDED_ROWS`.

        None is empty, if there are enough rows. A bucket with no such row count keeps its load.
        """
        runs, groups = -(-self.rows // PADDED_ROWS), len(self.sizes)
        if bucket_of(runs * PADDED_ROWS) != bucket_of(self.rows):
            return self
        ends, least = [0], int(runs >= groups)
        for group, end in enumerate(self.offsets, 1):
            last = runs - least * (groups - group)
            ends.append(min(max(-(-end // PADDED_ROWS), ends[-1] + least), last))
        sizes = tuple((end - start) * PADDED_ROWS for start, end in itertools.pairwise(ends))
        return replace(self, rows=runs * PADDED_ROWS, sizes=sizes)


@dataclass(frozen=True)
class Task:
    """A problem with the weighted mix of loads to tune it on, and a name for people."""

    problem: Problem
    loads: tuple[Load, ...]
    label: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        site = self.problem.site
        if not 1 <= len(self.loads) <= MAX_LOADS:
            raise InputError(f"a task has 1 to {MAX_LOADS} loads, not {len(self.loads)}")
        for load in self.loads:
            if load.live_rows == 0:
                raise InputError("a load has no rows, so there is nothing to time")
            if bucket_of(load.rows) != self.problem.bucket:
                raise InputError(f"{load.rows} rows are outside bucket {self.problem.bucket}")
            if len(load.sizes) != (site.groups if site.ragged else 0):
                raise InputError(f"{len(load.sizes)} group sizes do not fit {site.describe()}")
        if site.padded:
            object.__setattr__(self, "loads", tuple(load.padded() for load in self.loads))


def distinct_tasks(tasks: Iterable[Task]) -> list[Task]:
    """The first task of each problem, in order."""
    distinct: dict[Problem, Task] = {}
    for task in tasks:
        distinct.setdefault(task.problem, task)
    return list(distinct.values())


def flops(site: Site, load: Load) -> int:
    """Floating-point operations of the product."""
    batch = site.groups if site.form == "batched" else 1
    return 2 * batch * math.prod(site.sizes(load.live_rows))


def least_bytes(site: Site, load: Load) -> int:
    """Bytes moved if each operand and scale is read, and each output written, once.

    The weights of a group with no rows are never read, but its weight gradient is written.
    """
    if site.call:
        return 0  # a user's kernel may touch little of what it is given
    m, n, k = site.sizes(load.live_rows)
    used = sum(size > 0 for size in load.sizes)
    a_count, b_count, out_count = {
        "dense": (1, 1, 1),
        "batched": (site.groups,) * 3,
        "ragged_m": (1, used, 1),
        "ragged_n": (used, 1, 1),
        "ragged_k": (1, 1, site.groups),
    }[site.form]
    graph = site.graph
    full: list[Capture | Output] = [
        *graph.outputs,
        *(c for c in graph.captures if c.by_row and c.by_column),
    ]
    a_bytes = a_count * _operand_bytes(m, k, site.a_dtype, site.a_scaling)
    b_bytes = b_count * _operand_bytes(n, k, site.b_dtype, site.b_scaling)
    matrix_bytes = sum(math.prod(graph.shape_of(t, m, n)) * ITEM_BYTES[t.dtype] for t in full)
    return a_bytes + b_bytes + out_count * matrix_bytes


def _operand_bytes(outer: int, depth: int, dtype: str, scaling: Scaling | None) -> int:
    """The bytes of one matrix of an operand, with its scales."""
    size = outer * depth * ITEM_BYTES[dtype]
    if scaling is None:
        return size
    blocks = blocks_in(outer, scaling.outer) * blocks_in(depth, scaling.depth)
    return (size >> scaling.packed) + blocks * ITEM_BYTES[scaling.dtype]
