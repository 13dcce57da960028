"""The CuTe kernel, with the model in place of the GPU."""

import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch

from gemmtune.core.keys import content_key
from gemmtune.core.target import H100
from gemmtune.kernels.cache import cached
from gemmtune.kernels.contract import Resources
from gemmtune.kernels.cute import binary, launch
from gemmtune.kernels.cute.kernel import CuteKernel
from gemmtune.kernels.cute.variant import passes_for, variant_for
from gemmtune.kernels.moe.permute import after_gather
from gemmtune.kernels.tl.finish import with_later_passes
from gemmtune.kernels.versions import cute_tool_versions, kernels_digest
from support.hopper.grid import Grid
from support.hopper.memory import GlobalMemory, TensorMap, require
from support.hopper.parse import parse

SMALL_HOPPER = dataclasses.replace(H100, sms=2)


@contextlib.contextmanager
def _every_parameter_kept():
    """Keep a kernel's unused parameters: DSL 4.9 drops them, and the model cannot tell which."""
    from cutlass._mlir import ir
    from cutlass._mlir.dialects import llvm

    from gemmtune.kernels.cute.sm90 import ptx

    address_of = ptx.address_of

    def after_a_use_of_each(tensor_map):
        for parameter in ir.InsertionPoint.current.block.arguments:
            if constraint := {"i32": "r", "i64": "l", "f32": "f"}.get(str(parameter.type)):
                llvm.inline_asm(None, [parameter], "// $0", constraint, has_side_effects=True)
        address = address_of(tensor_map)
        ptx.asm("// $0", address)
        return address

    with mock.patch.object(ptx, "address_of", after_a_use_of_each):
        yield


@functools.cache
def program_of(variant):
    """A variant's parsed PTX, compiled once into the cache."""

    def compile_():
        with tempfile.TemporaryDirectory() as folder, _every_parameter_kept():
            binary.compile_to_files(variant, Path(folder), "gemm")
            return {}, next(Path(folder).glob("*.ptx")).read_bytes()

    sources = kernels_digest(), Path(__file__).read_text()
    key = content_key((variant, cute_tool_versions(), sources))
    return parse(cached("cute-ptx", key, compile_)[1].decode().rstrip("\0"))


def _number(value):
    return int(getattr(value, "value", value))


def _tensor_map(base, dtype, sizes, strides, box, *, swizzle, l2_promotion):
    sizes, strides = list(map(_number, sizes)), [16 * _number(stride) for stride in strides]
    return TensorMap(base, dtype.width // 8, sizes, strides, box, (0, 32, 64, 128)[swizzle])


def _flat(tree):
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _flat(branch)]
    return [] if tree is None else [tree]


def _run(variant, tensors, arguments, stream):
    """Stand in for the host function: build the kernel's arguments, and run it on the model."""
    from gemmtune.kernels.cute.sm90 import host

    call = host.call_of(arguments, variant)
    with mock.patch.object(host, "create_tensor_map_tiled", _tensor_map):
        flat = _flat(host.kernel_arguments(call, variant))
    grid = Grid(program_of(variant), flat, GlobalMemory(tensors), variant.cluster, seed=call.m)
    grid.run(call.blocks, variant.threads, variant.shared_bytes)


class ModelledCuteKernel(CuteKernel):
    """The CuTe kernel, launched on the model with CPU tensors."""

    def declines(self, site, device):
        return super().declines(site, SMALL_HOPPER)

    def compile(self, site, config, device):
        return Resources(variant_for(site, config).shared_bytes)

    def load(self, site, config, device):
        def run(operands, allocate):
            tensors = [leaf for leaf in _flat(operands) if isinstance(leaf, torch.Tensor)]

            tensors.append(counter := torch.zeros(2, dtype=torch.int32))

            def recording(*arguments, **options):
                tensors.append(allocate(*arguments, **options))
                return tensors[-1]

            def counters_for(gpu, stream):
                return contextlib.nullcontext(), iter([counter.data_ptr()])

            with (
                mock.patch.object(launch, "counters_for", counters_for),
                mock.patch.object(
                    launch, "host_function", lambda v: functools.partial(_run, v, tensors)
                ),
                mock.patch.object(launch, "current_raw_stream", return_value=0),
                mock.patch("torch.cuda.current_device", return_value=0),
            ):
                outputs = launch.Gemm(site, config, SMALL_HOPPER)(operands, recording)
            require(not counter.any(), "the kernel left its counter set")
            return outputs

        gemm = with_later_passes(run, site, passes_for(site, config), device)
        return gemm if config.get("gather") else after_gather(gemm, site, device, in_torch=True)
