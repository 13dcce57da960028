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
    """Takes its entry's arguments as one flat list."""

    blocks_per_sm: int

    def pointer(self, tensor: Tensor) -> Any:
        """The argument for a pointer."""

    def describer(
        self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Callable[[Tensor], Any]:
        """Makes the argument for the entry's `slot`-th TMA descriptor. The last stride is 1."""

    def launch(self, blocks: int, arguments: Sequence[Any]) -> None:
        """Run on the current stream."""


def load_program(entry: Entry, device: Device) -> Program:
    if device.is_gpu:
        return CudaProgram(entry, binary_for(entry, device.arch), device.arch)
    return InterpretedProgram(entry)
