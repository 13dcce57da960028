"""A launch: blocks in clusters, and the random order in which things happen."""

import collections
import random
import struct

import numpy as np

from support.hopper.memory import RANK_SHIFT, SHARED_BASE, TensorMap, require
from support.hopper.warp import Warp


class Block:
    def __init__(self, grid, index, shared_bytes):
        self.grid, self.index, self.rank = grid, index, index % grid.cluster
        self.shared = np.full(SHARED_BASE + shared_bytes, 0xFF, np.uint8)
        self.barriers, self.meetings, self.warps = {}, collections.defaultdict(list), []

    @property
    def peers(self):
        return self.grid.blocks[self.index - self.rank :][: self.grid.cluster]

    def places(self, addresses, size):
        require(not (addresses % size).any(), "misaligned shared access")
        return (addresses.astype(np.int64) % (1 << RANK_SHIFT))[..., None] + np.arange(size)

    def barrier(self, address):
        owner, offset = self.peers[address >> RANK_SHIFT], address % (1 << RANK_SHIFT)
        require(any(warp.lanes_at for warp in owner.warps), "a block that has exited was signalled")
        require(offset in owner.barriers, "an mbarrier was used before it was initialised")
        return owner.barriers[offset]

    def deliver(self, places, data, barrier):
        self.shared[places] = data
        own = self.rank << RANK_SHIFT | barrier % (1 << RANK_SHIFT)
        self.barrier(own).update(bytes_due=-data.size)


class Grid:
    """One launch of a kernel on the model."""

    def __init__(self, program, arguments, memory, cluster, seed=0):
        self.program, self.memory, self.cluster = program, memory, cluster
        self.arguments, self.tensor_maps, self.symbols = {}, {}, {}
        for handle, (name, value) in enumerate(zip(program.parameters, arguments, strict=True)):
            if isinstance(value, TensorMap):
                self.tensor_maps[handle] = value
                self.symbols[name] = np.full(32, handle, np.uint64)
            elif isinstance(value, float):
                (self.arguments[name],) = struct.unpack("I", struct.pack("f", value))
            else:
                self.arguments[name] = value
        self._random, self._in_flight = random.Random(seed), []

    def later(self, action, *arguments):
        self._in_flight.append((action, arguments))

    def run(self, blocks, threads, shared_bytes):
        require(blocks % self.cluster == 0, "the grid is no multiple of the cluster")
        self.blocks = [Block(self, index, shared_bytes) for index in range(blocks)]
        for block in self.blocks:
            block.warps = [Warp(block, index) for index in range(threads // 32)]
        warps = [warp for block in self.blocks for warp in block.warps]
        with np.errstate(all="ignore"):
            while warps := [warp for warp in warps if warp.lanes_at]:
                self.progress = bool(self._in_flight)
                self._random.shuffle(self._in_flight)
                for _ in range(self._random.randint(0, len(self._in_flight))):
                    action, arguments = self._in_flight.pop()
                    action(*arguments)
                for warp in self._random.sample(warps, len(warps)):
                    for _ in range(self._random.choice((3, 40, 4000))):
                        if not warp.step():
                            break
                        self.progress = True
                if not self.progress:
                    require(False, "deadlock:\n" + "\n".join(warp.describe() for warp in warps))
        require(not self._in_flight, "the kernel ended with copies in flight")
