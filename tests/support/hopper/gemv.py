"""The GEMV kernels, with the model in place of the GPU."""

import functools

from gemmtune.core.keys import content_key
from gemmtune.kernels.cache import cached
from gemmtune.kernels.cute.gemv.binary import GemvBuild, compiled
from support.hopper.grid import Grid
from support.hopper.memory import GlobalMemory
from support.hopper.parse import parse


@functools.cache
def _program_of(variant):
    key = content_key(GemvBuild(variant).key())
    return parse(cached("cute-ptx", key, lambda: ({}, compiled(variant)[0].encode()))[1].decode())


class ModelledProgram:
    """Stands in for `load_variant`. A launch may touch only the tensors that it is passed."""

    blocks_per_sm = 1

    def __init__(self, variant, device):
        self._variant, self._tensors = variant, []

    def pointer(self, tensor):
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def launch(self, blocks, arguments):
        v, memory, self._tensors = self._variant, GlobalMemory(self._tensors), []
        Grid(_program_of(v), arguments, memory, 1).run(blocks, 32 * v.warps, v.shared_bytes)
