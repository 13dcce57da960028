"""Turns operands into the CuTe GEMM's arguments, in the order of `sm90.host.Call`."""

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
from gemmtune.kernels.cute.counters import counters_for
from gemmtune.kernels.cute.variant import SETTLED, Operand, passes_for, variant_for
from gemmtune.kernels.launch_args import (
    A_SCALE,
    B_SCALE,
    B_SECOND,
    B_SECOND_SCALE,
    FIRST_CAPTURE,
    OFFS,
    ROUTING,
    A,
    B,
    CachedLaunch,
    Grid,
    OutputSpec,
    TensorArg,
    gemm_outputs,
)
from gemmtune.kernels.launch_list import listing
from gemmtune.kernels.layout import capture_strides
from gemmtune.torch_compat import current_raw_stream

# Places in a `Call`.
_BLOCKS, _COUNTER = SIZE_ARGUMENTS - 5, SIZE_ARGUMENTS - 1


def _address(tensor: int) -> TensorArg:
    return TensorArg(tensor, Tensor.data_ptr)


def _strides(tensor: Tensor, line_axis: int, operand: Operand) -> tuple[int, int]:
    """An operand's group and line strides. Torch leaves the stride of a size-1 axis arbitrary."""
    line = tensor.stride(line_axis) if tensor.size(line_axis) > 1 else 16
    return tensor.stride(0) if operand.grouped and tensor.size(0) > 1 else line, line


def _scale_strides(scale: Tensor) -> tuple[int, ...]:
    """The strides, in bytes, of scales shaped [..., outer, depth]. Groups may share them."""
    group = scale.stride(0) if scale.dim() == 3 and scale.size(0) > 1 else 0
    return tuple(stride * scale.itemsize for stride in (group, *scale.stride()[-2:]))


class Gemm(CachedLaunch):
    """The GEMM of one config at one site, with as much of the epilogue as its tile holds."""

    def __init__(self, site: Site, config: Config, device: Device) -> None:
        v = self._variant = variant_for(site, config)
        outputs = gemm_outputs(site, passes_for(site, config).steps[0])
        # A cluster takes one tile, and no more are launched than the device holds at once.
        most_blocks = device.sms // v.cluster * v.cluster * v.resident
        tile = v.block_m * v.cluster_m, v.block_n * v.cluster_n
        grid = Grid(*tile, v.cluster, most_blocks, device.sms, blocks_per_sm=v.resident)
        super().__init__(site, outputs, grid, v.gather)
        self._function = host_function(v)
        self._dynamic = bool(config["dynamic"])
        self._order = int(config["band"]), int(config["mix"])
        self._streaming = int(config["streaming"])
        self._device_index = torch.cuda.current_device()

    def arguments(self, operands: Operands, rows: int, outputs: Sequence[OutputSpec]) -> list[Any]:
        v, first_output = self._variant, FIRST_CAPTURE + len(operands.captures)
        tensors: list[Any] = []
        for index in range(len(outputs)):
            tensors += _address(first_output + index), *self._step_arguments(index, outputs)
        for number, capture in enumerate(operands.captures, FIRST_CAPTURE):
            tensors += _address(number), *capture_strides(capture)[:2]
        if v.pair:
            tensors.append(_address(B_SECOND))
        if operands.a_scale is not None:
            tensors += _address(A_SCALE), 0, *_scale_strides(operands.a_scale)
        if operands.b_scale is not None:
            second = _address(B_SECOND_SCALE) if v.pair else 0
            tensors += _address(B_SCALE), second, *_scale_strides(operands.b_scale.mT)
        return [
            _address(A),
            *_strides(operands.a, -2 if v.a_k_major else -1, v.a),
            _address(B),
            *_strides(operands.b, -1 if v.b_k_major else -2, v.b),
            *tensors[:3],
            *self._size_arguments(v.graph.width(self._site.n or 0)),
            0 if operands.offs is None else _address(OFFS),
            TensorArg(ROUTING, lambda routing: routing.sources.data_ptr()) if v.gather else 0,
            0,  # the blocks
            *self._order,
            self._streaming | SETTLED * operands.settled,
            0,  # the counter
            *tensors[3:],
        ]

    def run(self, blocks: int, arguments: list[Any]) -> None:
        if (dry_run := listing.get()) is not None:
            dry_run.launches.append((self.run, blocks, arguments))
            return None
        arguments[_BLOCKS], stream = blocks, current_raw_stream(self._device_index)
        handle = c_void_p(stream) if stream else None
        if not self._dynamic:
            return self._call(arguments, handle)
        in_order, counters = counters_for(self._device_index, stream)
        with in_order:
            arguments[_COUNTER] = next(counters)
            return self._call(arguments, handle)

    def _call(self, arguments: list[Any], handle: c_void_p | None) -> None:
        try:
            self._function(arguments, handle)
        except Exception as error:
            if driver_status(error) is None:
                raise
            self._run_again(arguments, handle)

    def _run_again(self, arguments: list[Any], stream: c_void_p | None) -> None:
        """Retry a call that the driver refused.

        It launched nothing, and may only lack a context.
        """
        bind_if_unbound(self._device_index)
        try:
            self._function(arguments, stream)
        except Exception as error:
            check(driver_status(error) or 0, f"launching {self._site.describe()}")
            raise
