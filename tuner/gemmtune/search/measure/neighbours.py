"""What a GEMM runs beside in a job: a collective on another stream, or the kernel before it.

Both are stood in for by kernels of `kernels/tl/device/neighbours.py`, on the current GPU.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gemmtune.core.problem import Load, Site
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Launch, Operands
from gemmtune.kernels.crowding import HELD_BYTES, HELD_SMS, HELD_THREADS, is_large
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.tl.binary import binary_for
from gemmtune.kernels.tl.driver import CudaProgram
from gemmtune.kernels.tl.signature import INT, Argument, Entry
from gemmtune.kernels.tl.variant import Variant

# A crowd that is never told to leave does so after this long. So does one that the host has left
# waiting, or that runs with no other kernel beside it, as under `CUDA_LAUNCH_BLOCKING`.
HOLD_LIMIT_NS = 50_000_000
LEAD_IN_US = 4.0  # as long as routing takes, or the tail of the layer's first GEMM


def _entry(name: str, threads: int, *arguments: Argument) -> Entry:
    variant = Variant("dense", "float32", True, False, (1, 1, 1), 0, 0, warps=threads // 32)
    return Entry(f"neighbours.{name}", arguments, variant)


HOLD = _entry("hold", HELD_THREADS, Argument("*i32"), INT, INT)
AWAIT_HOLDERS = _entry("await_holders", 32, Argument("*i32"), INT, INT)
LEAD_IN = _entry("lead_in", 32, INT)


def _loaded(entry: Entry, device: Device, shared_bytes: int = 0) -> CudaProgram:
    binary = binary_for(entry, device.arch)
    binary = dataclasses.replace(binary, shared_bytes=max(binary.shared_bytes, shared_bytes))
    return CudaProgram(entry.arguments, binary, device.arch)


class Crowd:
    """Holds multiprocessors as a collective does, with `HELD_SMS` blocks on another stream."""

    def __init__(self, device: Device) -> None:
        self._hold = _loaded(HOLD, device, min(HELD_BYTES, device.shared_bytes))
        self._await_holders = _loaded(AWAIT_HOLDERS, device)
        self._state = torch.zeros(3, dtype=torch.int32, device="cuda")
        self._ended, self._turn = self._state[1], 0
        self._ended.fill_(0)  # loading a kernel would wait for a crowd that waits for it
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        """What the block launches on the current stream runs with the crowd there throughout.

        The crowd arrives on an idle GPU, which gives each of its blocks a multiprocessor.
        """
        current, state, turn = torch.cuda.current_stream(), self._state.data_ptr(), self._turn + 1
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            self._hold.launch(HELD_SMS, (state, turn, HOLD_LIMIT_NS))
        self._turn = turn
        try:
            self._await_holders.launch(1, (state, turn * HELD_SMS, HOLD_LIMIT_NS))
            yield
        finally:
            self._ended.fill_(turn)
            current.wait_stream(self._stream)

    def misses(self) -> int:
        """How often so far it has come too late or left too soon. This waits for the GPU."""
        return int(self._state[2])


def runs_chained(site: Site, load: Load, device: Device) -> bool:
    """Whether the GEMM is like an expert layer's at few rows, where its neighbours matter."""
    return device.is_hopper and site.form == "ragged_m" and not is_large(site, load)


class LeadIn:
    """Plays the kernel before a layer's GEMM, which makes its inputs and lets it start early."""

    def __init__(self, device: Device) -> None:
        self._program = _loaded(LEAD_IN, device)

    def __call__(self) -> None:
        """Launch a kernel that idles for `LEAD_IN_US`."""
        self._program.launch(1, (int(1000 * LEAD_IN_US),))

    def before(self, launch: Launch, site: Site, operands: Operands) -> Callable[[], object]:
        """A call of this and then the GEMM, whose weights are settled unless it comes first."""
        operands = operands._replace(settled=not (site.top_k or site.graph.gate))

        def call() -> list[Tensor]:
            self()
            return launch(operands, torch.empty_strided)

        return call


@contextlib.contextmanager
def with_fresh_inputs(operands: Operands) -> Iterator[None]:
    """Bring into L2 what the kernels before a layer's GEMM would just have written."""
    for tensor in (operands.a, operands.a_scale, operands.offs, *(operands.routing or ())):
        if isinstance(tensor, Tensor):
            as_bytes(tensor).clone()
    yield
