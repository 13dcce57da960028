"""What a process of `gemmtune run` has counted: its GEMMs by module, and its expert layers."""

from dataclasses import dataclass

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device

FOLDER = "tally"  # in the job's folder, with a file for each process


@dataclass(frozen=True)
class Argument:
    """One of an expert layer's tensors. Its first size is 0 if that counts tokens."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False


@dataclass(frozen=True)
class Layer:
    """A call of the fused expert layer, less its token count: enough to make the call again.

    `in_transformers` says that transformers' own experts would run in its place.
    """

    arguments: tuple[Argument, ...]
    activation: str
    scalars: tuple[float, ...] = ()
    interleaved: bool = False
    family: str | None = None
    in_transformers: bool = False
    ep_size: int = 1

    def argument(self, name: str) -> Argument | None:
        return next((it for it in self.arguments if it.name == name), None)

    @property
    def has_stock(self) -> bool:
        """Whether stock torch has such a layer, which it has not for quantised weights."""
        return not (self.argument("gate_up_scale") or self.argument("down_scale"))


@dataclass(frozen=True)
class Origin:
    """Where in the program a call is made. `module` is "" outside any, and has `*` for an index."""

    module: str = ""
    backward: bool = False
    compiled: bool = False
    layer: Layer | None = None


@dataclass(frozen=True)
class Gemm:
    """A site at one bucket, and the candidate that ran it. `rows` are those of its first call."""

    site: Site
    rows: int
    device: Device
    candidate: Candidate
    tuned: bool = False
    family: str | None = None
    loads: tuple[Load, ...] = ()


@dataclass(frozen=True)
class LeftToTorch:
    """A GEMM that torch ran, and why."""

    op: str
    shape: str
    reason: str


@dataclass(frozen=True)
class LayerPass:
    """A pass of the origin's layer. A backward pass `needs` the gradients of these arguments."""

    bucket: int
    training: bool = False
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Count:
    """The calls of one of the three from one origin, and whether CUDA graphs replayed them."""

    origin: Origin
    calls: int
    replayed: bool = False
    gemm: Gemm | None = None
    left: LeftToTorch | None = None
    layer_pass: LayerPass | None = None


@dataclass(frozen=True)
class Linear:
    """An `nn.Linear` of a model that the job has called. Eagerly, its calls are not seen."""

    module: str
    shape: str


@dataclass(frozen=True)
class Tally:
    """One process's file."""

    rank: int = 0
    counts: tuple[Count, ...] = ()
    linears: tuple[Linear, ...] = ()


@dataclass(frozen=True)
class GemmCase:
    """A GEMM to time beside torch's."""

    site: Site
    bucket: int
    device: Device
    family: str | None = None


@dataclass(frozen=True)
class LayerCase:
    """An expert layer to time beside the stock one. `needs` names its backward pass's gradients."""

    layer: Layer
    bucket: int
    device: Device
    compiled: bool
    replayed: bool
    training: bool
    needs: tuple[str, ...]


@dataclass(frozen=True)
class Times:
    """The time of one call with gemmtune, and of one in stock torch, if that has the op."""

    time_us: float
    stock_us: float | None


@dataclass(frozen=True)
class Timing:
    """A case's times at a mean row count, and the candidates that ran in it."""

    rows: float
    candidates: tuple[Candidate, ...]
    forward: Times
    backward: Times | None = None
