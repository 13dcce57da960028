"""Triton's interpreter with a GPU's kind of arguments, so that a CPU can run lists of launches."""

import ctypes
import functools

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from gemmtune.kernels import launch_list
from gemmtune.kernels.launch_list import listing
from gemmtune.kernels.tl.interpreter import InterpretedProgram
from gemmtune.kernels.tl.signature import leaves
from gemmtune.runtime import launch
from gemmtune.runtime.moe import repeats

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "i1": torch.bool,
    "u8": torch.uint8,
    "fp8e4nv": torch.float8_e4m3fn,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
_interpret = InterpretedProgram.launch


def _at(address, argument):
    dtype = DTYPES[argument.type.removeprefix("*").removeprefix("tensordesc<").partition("[")[0]]
    return torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype)


def _describer(program, slot, shape, strides):
    argument = [it for _, it in leaves(program._entry.arguments) if it.block][slot]

    def at(sizes, address):
        return TensorDescriptor(_at(address, argument), sizes, [*strides], [*argument.block])

    def describe(tensor, rows):
        base, make = tensor.data_ptr(), functools.partial(at, [size or rows for size in shape])
        return make(base) if type(base) is int else base.described(make)

    return describe


def _launch(program, blocks, arguments):
    if (dry_run := listing.get()) is not None:
        dry_run.launches.append((program.launch, blocks, [*arguments]))
        return
    kinds = [argument for _, argument in leaves(program._entry.arguments)]
    tensors = [
        _at(value, kind) if kind.type[0] == "*" and not kind.block else value
        for value, kind in zip(arguments, kinds, strict=True)
    ]
    _interpret(program, blocks, tensors)


@pytest.fixture
def by_address(monkeypatch):
    """With no GPU, the layer takes a CPU for one. What a list of launches allocates holds NaN."""
    allocate = launch_list.empty_on_current_gpu
    if not torch.cuda.is_available():
        monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")
        monkeypatch.setattr(InterpretedProgram, "pointer", staticmethod(torch.Tensor.data_ptr))
        monkeypatch.setattr(InterpretedProgram, "describer", _describer)
        monkeypatch.setattr(InterpretedProgram, "launch", _launch)
        monkeypatch.setattr(launch, "_with_checked_offsets", lambda inner, site: inner)
        monkeypatch.setattr(repeats, "_is_on_gpu", lambda x: x.is_cpu)
        monkeypatch.setattr(repeats, "current_device", lambda: None)

        def allocate(shape, strides, dtype):
            return torch.empty_strided(shape, strides, dtype=dtype)

    def spoilt(*layout):
        tensor = allocate(*layout)
        tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(launch_list, "empty_on_current_gpu", spoilt)
