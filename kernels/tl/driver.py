"""Launches a cubin through the CUDA driver.

Triton's own launcher takes several microseconds to build each TMA descriptor in Python, and needs
a C compiler for every new signature. This one needs neither Triton nor a compiler once a binary is
cached. It checks its idea of the parameters against the list in the kernel's PTX.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import CompileError
from gemmtune.kernels.cuda import bind_if_unbound, check, device_handle, driver
from gemmtune.kernels.launch_list import listing
from gemmtune.kernels.tl.binary import Binary
from gemmtune.kernels.tl.signature import leaves
from gemmtune.torch_compat import current_raw_stream

_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_L2_PROMOTION_128B = 2
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # TMA only moves bits, so CUtensorMapDataType by width
_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
_MAP_BYTES = 128

# Blackwell's drivers fault at random on a tensor map that is not dense, or overlaps itself, over an
# allocation of under 128 KB. NVIDIA's remedy is to clear bit 85 of the map (the release notes of
# driver 595.71.05). No driver version is known to be free of it.
_BLACKWELL = range(100, 130)
_SMALL_ALLOCATION_BYTES = 128 << 10
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)

_LOADED: dict[tuple[bytes, int], tuple[c_void_p, int]] = {}  # by cubin and GPU


class _LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig. ctypes passes one pointer to it faster than eight numbers."""

    _fields_ = (
        *((name, c_uint) for name in ("blocks", "blocks_y", "blocks_z")),
        *((name, c_uint) for name in ("threads", "threads_y", "threads_z", "shared_bytes")),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _LaunchAttribute(ctypes.Structure):
    """The driver's CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_START_EARLY = _LaunchAttribute(id=6, value=(1,))


def _aligned_buffer(size: int) -> tuple[memoryview, int]:
    """Zeroed memory that starts at a 128-byte boundary, and its address."""
    buffer = ctypes.create_string_buffer(size + 128)
    offset = -ctypes.addressof(buffer) % 128
    return memoryview(buffer).cast("B")[offset : offset + size], ctypes.addressof(buffer) + offset


def parameter_formats(arguments: tuple[Any, ...], binary: Binary) -> list[str | None]:
    """The `struct` format of each kernel parameter; `None` for those that stay zero.

    Triton follows a descriptor with its shape and strides, and the last argument with pointers to
    scratch memory. Our kernels read none of them.
    """
    formats: list[str | None] = []
    sizes: list[int] = []
    for _, argument in leaves(arguments):
        if rank := len(argument.block):
            formats += [f"{_MAP_BYTES}s", *[None] * 2 * rank]
            sizes += [_MAP_BYTES, *[4] * rank, *[8] * rank]
        else:
            code = _FORMATS.get(argument.type, "Q")
            formats.append(code)
            sizes.append(struct.calcsize(code))
    scratch = max(len(binary.parameter_bytes) - len(sizes), 0)
    if binary.parameter_bytes != sizes + [8] * scratch:
        raise CompileError("this Triton release passes kernel arguments in an unknown way")
    return formats + [None] * scratch


class _TensorMapEncoder:
    """Builds one slot's TMA descriptors, and caches them, since buffers come back every step."""

    def __init__(self, layout: dict[str, Any], device_index: int) -> None:
        box = layout["block_size"]
        rank = self._rank = len(box)
        self._device_index, self._item_bytes = device_index, layout["elem_size"]
        self._map = (c_char * _MAP_BYTES).from_buffer(_aligned_buffer(_MAP_BYTES)[0])
        self._base = c_void_p()
        self._numbers = (c_uint64 * (2 * rank - 1))()  # the sizes, and then the strides in bytes
        self._number_bytes = memoryview(self._numbers).cast("B")
        self._call = functools.partial(
            driver().cuTensorMapEncodeTiled,
            byref(self._map),
            _UNSIGNED_OF_SIZE[self._item_bytes],
            rank,
            self._base,
            byref(self._numbers),
            byref(self._numbers, 8 * rank),
            byref((c_uint * rank)(*reversed(box))),
            byref((c_uint * rank)(*[1] * rank)),
            0,
            layout["swizzle"],
            _L2_PROMOTION_128B,
            0,
        )
        self._lock = threading.Lock()
        self._encode = functools.lru_cache(maxsize=1024)(self._encode_anew)

    def describer(
        self, shape: tuple[int | None, ...], strides: tuple[int, ...]
    ) -> Callable[[Tensor, int], bytes]:
        # The driver lists axes innermost first, and has no stride for that one.
        sizes = [size or 0 for size in reversed(shape)]
        byte_strides = [stride * self._item_bytes for stride in strides[-2::-1]]
        numbers = struct.pack(f"{len(self._numbers)}Q", *sizes, *byte_strides)
        encode = self._encode
        axis = shape[::-1].index(None) if None in shape else -1

        def describe(tensor: Tensor, rows: int) -> Any:
            base: Any = tensor.data_ptr()
            rows = 0 if axis < 0 else rows
            if type(base) is int:
                return encode(numbers, axis, rows, base)
            return base.described(functools.partial(encode, numbers, axis, rows))  # in a dry run

        return describe

    def _encode_anew(self, numbers: bytes, axis: int, rows: int, base: int) -> bytes:
        with self._lock:
            self._base.value, self._number_bytes[:] = base, numbers
            if rows:
                self._numbers[axis] = rows
            status = self._call()
            if status and bind_if_unbound(self._device_index):
                status = self._call()
            if status:
                sizes, strides = self._numbers[: self._rank], self._numbers[self._rank :]
                check(status, f"describing a tensor of sizes {sizes} and byte strides {strides}")
            return self._map.raw


def _mended_for_blackwell(tensor_map: bytes, tensor: Tensor) -> bytes:
    """The tensor map, with its faulty bit cleared if the tensor may lie in a small allocation.

    The map's own sizes do not tell: a ragged one declares 2^30 rows.
    """
    if min(tensor.nbytes, tensor.untyped_storage().nbytes()) >= _SMALL_ALLOCATION_BYTES:
        return tensor_map
    mended = bytearray(tensor_map)
    mended[_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
    return bytes(mended)


class CudaProgram:
    """A `Program` loaded on the current GPU. It stays loaded: a CUDA graph may still hold it."""

    pointer = staticmethod(Tensor.data_ptr)

    def __init__(self, arguments: tuple[Any, ...], binary: Binary, arch: int) -> None:
        self._device_index, self._arch = torch.cuda.current_device(), arch
        function, self.blocks_per_sm = _load(binary, self._device_index)
        self._config = _LaunchConfig(1, 1, 1, binary.threads, 1, 1, binary.shared_bytes)
        if binary.chained:
            self._config.attributes = ctypes.addressof(_START_EARLY)
            self._config.attribute_count = 1
        self._encoders = [_TensorMapEncoder(it, self._device_index) for it in binary.tensor_maps]
        formats = parameter_formats(arguments, binary)
        layout = struct.Struct("".join(filter(None, formats)))
        buffer, start = _aligned_buffer(layout.size + 16)
        self._pack = functools.partial(layout.pack_into, buffer, 0)
        zero, packed, addresses = start + layout.size + 8, "", []
        for code in formats:
            packed += code or ""
            end = start + struct.calcsize(packed)
            addresses.append(end - struct.calcsize(code) if code else zero)
        parameters = (c_void_p * len(addresses))(*addresses)
        self._launch = functools.partial(
            driver().cuLaunchKernelEx, byref(self._config), function, byref(parameters), None
        )
        self._lock = threading.Lock()

    def describer(
        self, slot: int, shape: tuple[int | None, ...], strides: tuple[int, ...]
    ) -> Callable[[Tensor, int], bytes]:
        describe = self._encoders[slot].describer(shape, strides)
        if self._arch in _BLACKWELL:
            return lambda tensor, rows: _mended_for_blackwell(describe(tensor, rows), tensor)
        return describe

    def launch(self, blocks: int, arguments: Sequence[Any]) -> None:
        if (dry_run := listing.get()) is not None:
            dry_run.launches.append((self.launch, blocks, [*arguments]))
            return
        config = self._config
        with self._lock:
            config.blocks, config.stream = blocks, current_raw_stream(self._device_index)
            self._pack(*arguments)
            status = self._launch()
            if status and bind_if_unbound(self._device_index):
                status = self._launch()
        if status:
            check(status, "launching a kernel")


def _load(binary: Binary, device_index: int) -> tuple[c_void_p, int]:
    """Load a cubin once, and return its handle and how many blocks fit on a multiprocessor.

    The handle is a `CUkernel`, which belongs to no context: a launch runs in its stream's context,
    or for the default stream in the thread's.
    """
    cubin = binary.cubin
    if (cubin, device_index) not in _LOADED:
        cuda, library, kernel, function = driver(), c_void_p(), c_void_p(), c_void_p()
        bind_if_unbound(device_index)
        status = cuda.cuLibraryLoadData(byref(library), cubin, None, None, 0, None, None, 0)
        check(status, "loading a kernel")
        status = cuda.cuLibraryGetKernel(byref(kernel), library, binary.name.encode())
        check(status, "finding a kernel")
        status = cuda.cuKernelSetAttribute(
            _MAX_DYNAMIC_SHARED, binary.shared_bytes, kernel, device_handle(device_index)
        )
        check(status, f"asking for {binary.shared_bytes} bytes of shared memory")
        check(cuda.cuKernelGetFunction(byref(function), kernel), "loading a kernel")
        resident = c_int()
        status = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            byref(resident), function, binary.threads, ctypes.c_size_t(binary.shared_bytes)
        )
        check(status, "reading a kernel's occupancy")
        _LOADED[cubin, device_index] = kernel, max(resident.value, 1)
    return _LOADED[cubin, device_index]
