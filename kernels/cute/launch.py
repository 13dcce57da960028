"""Turns operands into a `device.host.Call`. This is the call path."""

import functools
import math
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Operands
from gemmtune.kernels.cute.binary import host_function
from gemmtune.kernels.cute.variant import Operand, variant_for
from gemmtune.kernels.layout import DTYPES, capture_strides, layout_of
from gemmtune.torch_compat import current_raw_stream


def _strides(tensor: Tensor, line_axis: int, operand: Operand) -> tuple[int, int]:
    """Between groups, and between lines. Torch leaves the stride of a size-1 axis arbitrary."""
    line = tensor.stride(line_axis) if tensor.size(line_axis) > 1 else 8
    return tensor.stride(0) if operand.grouped and tensor.size(0) > 1 else line, line


class Gemm:
    """The `Launch` of one config at one site."""

    def __init__(self, site: Site, config: Config, device: Device) -> None:
        v = self._variant = variant_for(site, config)
        self._function = host_function(v)
        self._form, self._groups = site.form, site.groups
        self._outputs = functools.lru_cache(maxsize=64)(self._plan_outputs)
        self._dynamic = bool(config["dynamic"])
        self._options = int(config["band"]), int(config["mix"]), int(config["streaming"])
        self._clusters = device.sms // v.cluster
        self._device_index = torch.cuda.current_device()

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        v, (a, b, offs, captures, scalars) = self._variant, operands
        m, k = a.shape[-2:]
        n, device = b.size(-1), a.device
        plans, blocks = self._outputs(m, n)
        outs, tensors = [], []
        for shape, strides, dtype, padded, steps in plans:
            out = allocate(shape, strides, dtype=dtype, device=device)
            if padded:
                out.view(torch.uint8).zero_()
            outs.append(out)
            tensors += out.data_ptr(), *steps
        for capture in captures:
            tensors += capture.data_ptr(), *capture_strides(capture)[:2]
        counter = allocate((1,), (1,), dtype=torch.int32, device=device) if self._dynamic else None
        call = (
            a.data_ptr(),
            *_strides(a, -2 if v.a_k_major else -1, v.a),
            b.data_ptr(),
            *_strides(b, -1 if v.b_k_major else -2, v.b),
            *tensors[:3],
            self._groups,
            m,
            v.graph.width(n),
            k,
            0 if offs is None else offs.data_ptr(),
            0 if counter is None else counter.data_ptr(),
            blocks,
            *self._options,
            tensors[3:] or None,
            [float(scalar) for scalar in scalars] or None,
        )
        self._function(call, c_void_p(current_raw_stream(self._device_index)))
        return outs

    def _plan_outputs(self, m: int, n: int) -> tuple[list[tuple[Any, ...]], int]:
        """How to make each output, and the blocks to launch."""
        v, plans = self._variant, []
        for output in v.graph.outputs:
            shape, strides = layout_of(v.graph, output, self._form, self._groups, m, n)
            # The padding of blocked scales must be zero, and no tile need cover it.
            padded = output.blocked and shape[-1] != math.prod(v.graph.shape_of(output, m, n))
            steps = strides[0] if v.out_grouped else 0, 0 if output.blocked else strides[-2]
            plans.append((shape, strides, DTYPES[output.dtype], padded, steps))
        return plans, min(self._most_tiles(m, n), self._clusters) * v.cluster

    def _most_tiles(self, m: int, n: int) -> int:
        v = self._variant
        tiles_m, tiles_n = -(-m // (v.block_m * v.cluster_m)), -(-n // (v.block_n * v.cluster_n))
        if self._form == "ragged_m":
            return min(m, tiles_m + self._groups - 1) * tiles_n
        return self._groups * tiles_m * tiles_n
