"""A stand-in for the CUDA driver's library, which follows its documentation on contexts."""

import ctypes
import threading

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE = 1, 201, 400
PRIMARY, GREEN = 0x1000, 0x2000
KERNEL = 0x3000  # a handle that belongs to no context


def give(reference, value):
    reference._obj.value = value
    return 0


class Driver:
    """Each thread starts with no context. `launches` holds the context that each one ran in."""

    def __init__(self):
        self.thread, self.launches, self.refusal = threading.local(), [], 0

    @property
    def context(self):
        return getattr(self.thread, "context", None)

    def _status(self):
        return INVALID_CONTEXT if self.context is None else self.refusal

    def cuGetErrorString(self, status, text):
        return give(text, b"invalid argument" if status == INVALID_VALUE else b"other")

    def cuDeviceGet(self, device, index):
        return give(device, index)

    def cuDevicePrimaryCtxRetain(self, context, device):
        return give(context, PRIMARY + device.value)

    def cuCtxGetCurrent(self, context):
        return give(context, self.context)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context.value
        return 0

    def cuLibraryLoadData(self, library, *_):
        return give(library, 1)

    def cuLibraryGetKernel(self, kernel, *_):
        return give(kernel, KERNEL)

    def cuKernelSetAttribute(self, *_):
        return 0

    def cuKernelGetFunction(self, function, kernel):
        return self._status() or give(function, KERNEL + self.context)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, *_):
        return self._status() or give(blocks, 1)

    def cuTensorMapEncodeTiled(self, tensor_map, *_):
        ctypes.memset(tensor_map, 0xFF, 128)
        return self._status()

    def cuLaunchKernelEx(self, config, function, *_):
        if status := self._status():
            return status
        if function.value not in (KERNEL, KERNEL + self.context):
            return INVALID_HANDLE
        self.launches.append(self.context)
        self.config = config._obj
        return 0
