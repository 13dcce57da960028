"""Turns operands into a `sm90.host.Call`. This is the call path."""

from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.cuda import bind_if_unbound, check
from gemmtune.kernels.cute.binary import SIZE_ARGUMENTS, driver_status, host_function
from gemmtune.kernels.cute.counters import counter_for
from gemmtune.kernels.cute.variant import Operand, passes_for, variant_for
from gemmtune.kernels.launch_args import (
    FIRST_CAPTURE,
    OFFS,
    SOURCES,
    A,
    B,
    CachedLaunch,
    OutputSpec,
    TensorArg,
    gemm_outputs,
)
from gemmtune.kernels.layout import capture_strides
from gemmtune.torch_compat import current_raw_stream

_COUNTER, _RESETS = SIZE_ARGUMENTS - 2, SIZE_ARGUMENTS - 1


def _address(tensor: int) -> TensorArg:
    return TensorArg(tensor, Tensor.data_ptr)


def _strides(tensor: Tensor, line_axis: int, operand: Operand) -> tuple[int, int]:
    """Between groups, and between lines. Torch leaves the stride of a size-1 axis arbitrary."""
    line = tensor.stride(line_axis) if tensor.size(line_axis) > 1 else 8
    return tensor.stride(0) if operand.grouped and tensor.size(0) > 1 else line, line


class Gemm(CachedLaunch):
    """The GEMM of one config at one site, with as much of the epilogue as its tile holds."""

    def __init__(self, site: Site, config: Config, device: Device) -> None:
        super().__init__()
        v = self._variant = variant_for(site, config)
        self._function = host_function(v)
        self._site, self._form, self._groups = site, site.form, site.groups
        self._sweep = passes_for(site, config).sweeps[0]
        self._dynamic = bool(config["dynamic"])
        self._options = int(config["band"]), int(config["mix"]), int(config["streaming"])
        self._clusters = device.sms // v.cluster
        self._device_index = torch.cuda.current_device()

    def recipe(self, operands: Operands) -> tuple[list[OutputSpec], list[Any], int]:
        v, (a, b, offs, captures) = self._variant, operands[:4]
        (m, k), n = a.shape[-2:], b.size(-1)
        if v.gather:
            assert operands.routing is not None
            m = len(operands.routing.sources)
        outputs, first = gemm_outputs(self._site, self._sweep, m, n), FIRST_CAPTURE + len(captures)
        tensors: list[Any] = []
        for number, output in enumerate(outputs, first):
            tensors += _address(number), *output.steps
        for number, capture in enumerate(captures, FIRST_CAPTURE):
            tensors += _address(number), *capture_strides(capture)[:2]
        blocks = min(self._most_tiles(m, n), self._clusters) * v.cluster
        arguments = [
            _address(A),
            *_strides(a, -2 if v.a_k_major else -1, v.a),
            _address(B),
            *_strides(b, -1 if v.b_k_major else -2, v.b),
            *tensors[:3],
            *(self._groups, m, v.graph.width(n), k),
            0 if offs is None else _address(OFFS),
            _address(SOURCES) if v.gather else 0,
            blocks,
            *self._options,
            *(0, 0),  # the counter
            *tensors[3:],
        ]
        return outputs, arguments, blocks

    def run(self, blocks: int, arguments: list[Any], scalars: Sequence[float]) -> None:
        stream = current_raw_stream(self._device_index)
        if self._dynamic:
            _held, arguments[_COUNTER], arguments[_RESETS] = counter_for(self._device_index, stream)
        if scalars:
            arguments += map(float, scalars)
        handle = c_void_p(stream) if stream else None
        try:
            self._function(arguments, handle)
        except Exception as error:
            if driver_status(error) is None:
                raise
            self._run_again(arguments, handle)

    def _run_again(self, arguments: list[Any], stream: c_void_p | None) -> None:
        """A call that the driver refused has not launched the GEMM, and may only lack a context."""
        bind_if_unbound(self._device_index)
        try:
            self._function(arguments, stream)
        except Exception as error:
            check(driver_status(error) or 0, f"launching {self._site.describe()}")
            raise

    def _most_tiles(self, m: int, n: int) -> int:
        v = self._variant
        tiles_m, tiles_n = -(-m // (v.block_m * v.cluster_m)), -(-n // (v.block_n * v.cluster_n))
        if self._form == "ragged_m":
            return min(m, tiles_m + self._groups - 1) * tiles_n
        return self._groups * tiles_m * tiles_n
