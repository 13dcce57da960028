"""A kernel that is ready to launch, on the GPU or in Triton's interpreter."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from gemmtune.core.target import Device
from gemmtune.kernels.tl.binary import binary_for
from gemmtune.kernels.tl.driver import CudaProgram
from gemmtune.kernels.tl.interpreter import InterpretedProgram
from gemmtune.kernels.tl.signature import Entry


class Program(Protocol):
    """A loaded kernel, which takes its entry's arguments as one flat list."""

    blocks_per_sm: int

    def pointer(self, tensor: Tensor) -> Any:
        """The argument that passes this tensor as a pointer."""

    def describer(
        self, slot: int, shape: tuple[int | None, ...], strides: tuple[int, ...]
    ) -> Callable[[Tensor, int], Any]:
        """A function from a tensor and a row count to the `slot`-th TMA descriptor.

        One size may be `None`, which stands for the row count. The last stride must be 1.
        """

    def launch(self, blocks: int, arguments: Sequence[Any]) -> None:
        """Run on the current stream."""


def load_program(entry: Entry, device: Device) -> Program:
    """Load an entry on the current GPU, or in the interpreter if the device is the CPU."""
    if device.is_gpu:
        return CudaProgram(entry.arguments, binary_for(entry, device.arch), device.arch)
    return InterpretedProgram(entry)
