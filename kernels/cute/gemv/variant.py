"""The compile-time switches of the two GEMV kernels. Every size and stride of a weight is one."""

from dataclasses import dataclass

from gemmtune.core.epilogue import Epilogue, blocks_in
from gemmtune.core.scaling import Scaling

MOST_TOKENS = 8  # the width of `mma.sync`
TILE = 16  # and its height, in rows of the weights
SEGMENT_BYTES = 64  # of a row, which four lanes load at once
SUMS_BYTES = 512  # a warp's four sums in each lane
LATE = 1


@dataclass(frozen=True)
class Matrices:
    """An [E, N, K] stack of weights with stride 1 along K. Strides count items."""

    n: int
    k: int
    strides: tuple[int, int]
    scaling: Scaling | None = None
    scale_strides: tuple[int, int, int] = (0, 0, 0)

    @property
    def item_bytes(self) -> int:
        return 1 if self.scaling else 2

    @property
    def packed(self) -> bool:
        return self.scaling is not None and self.scaling.packed

    @property
    def is_fp8(self) -> bool:
        return self.scaling is not None and not self.packed

    @property
    def segment_k(self) -> int:
        return SEGMENT_BYTES // self.item_bytes << self.packed

    @property
    def segments(self) -> int:
        return blocks_in(self.k, self.segment_k)


@dataclass(frozen=True)
class Variant:
    """One kernel: the first if it has a `graph`, which is the activation, and else the second."""

    weights: Matrices
    input_dtype: str
    output_dtype: str
    experts: int
    top_k: int
    id_bytes: int
    warps: int
    segments: int  # how many of each row a warp loads in one step
    blocks_per_sm: int
    period: int = 0  # with FP8 weights, the inputs that share a scale
    graph: Epilogue | None = None
    paired: bool = False  # the halves of a gate are two tensors
    routing_dtype: str = ""  # the second kernel's, like `biased`
    biased: bool = False

    @property
    def gate(self) -> str | None:
        return self.graph.gate if self.graph else None

    @property
    def width(self) -> int:
        """The output's columns."""
        return self.weights.n // (2 if self.gate and not self.paired else 1)

    @property
    def columns(self) -> int:
        """The output's columns in one tile."""
        return TILE // 2 if self.gate else TILE

    @property
    def apart(self) -> int:
        """How far a lane's second row of the weights is from its first, were a pair one tensor."""
        return {"interleaved": 1, "concatenated": self.width, None: TILE // 2}[self.gate]

    @property
    def tiles(self) -> int:
        return self.width // self.columns

    @property
    def segment_k(self) -> int:
        return self.weights.segment_k

    @property
    def step_k(self) -> int:
        return self.segments * self.segment_k

    @property
    def steps(self) -> int:
        return blocks_in(self.weights.k, self.step_k)

    @property
    def scalars(self) -> int:
        return self.graph.scalars if self.graph else 0

    # Shared memory: two sets of every warp's sums, then each warp's quantised inputs

    @property
    def token_bytes(self) -> int:
        """A token's values for one step, then its scales. No two in a load share a bank."""
        return self.step_k + SEGMENT_BYTES if self.period else 0

    @property
    def inputs_offset(self) -> int:
        return 2 * self.warps * SUMS_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.inputs_offset + self.warps * MOST_TOKENS * self.token_bytes
