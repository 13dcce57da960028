"""Turns operands into a `device.host.Call`. This is the call path."""

from ctypes import c_void_p

import torch
from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Operands
from gemmtune.kernels.cute.binary import host_function
from gemmtune.kernels.cute.variant import Operand, variant_for
from gemmtune.kernels.layout import DTYPES, capture_strides, output_layout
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
        self._dtypes = [DTYPES[output.dtype] for output in site.graph.outputs]
        self._dynamic = bool(config["dynamic"])
        self._options = int(config["band"]), int(config["mix"]), int(config["streaming"])
        self._clusters = device.sms // v.cluster
        self._device_index = torch.cuda.current_device()

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        v, (a, b, offs, captures, scalars) = self._variant, operands
        m, k = a.shape[-2:]
        n, device = b.size(-1), a.device
        shape, strides = output_layout(self._form, self._groups, m, n, 2)
        outs = [allocate(shape, strides, dtype=dtype, device=device) for dtype in self._dtypes]
        counter = allocate((1,), (1,), dtype=torch.int32, device=device) if self._dynamic else None
        call = (
            a.data_ptr(),
            *_strides(a, -2 if v.a_k_major else -1, v.a),
            b.data_ptr(),
            *_strides(b, -1 if v.b_k_major else -2, v.b),
            outs[0].data_ptr(),
            outs[-1].data_ptr(),
            strides[-2],
            self._groups,
            m,
            n,
            k,
            0 if offs is None else offs.data_ptr(),
            0 if counter is None else counter.data_ptr(),
            min(self._most_tiles(m, n), self._clusters) * v.cluster,
            *self._options,
            [x for c in captures for x in (c.data_ptr(), *capture_strides(c))] or None,
            [float(scalar) for scalar in scalars] or None,
        )
        self._function(call, c_void_p(current_raw_stream(self._device_index)))
        return outs

    def _most_tiles(self, m: int, n: int) -> int:
        v = self._variant
        tiles_m, tiles_n = -(-m // (v.block_m * v.cluster_m)), -(-n // (v.block_n * v.cluster_n))
        if self._form == "ragged_m":
            return min(m, tiles_m + self._groups - 1) * tiles_n
        return self._groups * tiles_m * tiles_n
