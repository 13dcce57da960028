"""One warp: its lanes' registers and program counters, and what its instructions do."""

import collections

import numpy as np

from support.hopper.arithmetic import compute, decode, encode
from support.hopper.memory import RANK_SHIFT, SHARED_BASE, Barrier, require, swizzled

LANES = np.arange(32)
ALL_LANES = np.ones(32, bool)  # this very array, so that a converged warp takes short cuts
JUNK = np.full(32, 0x7FC0_DEAD, np.uint64)  # NaN, as a float
# These wait for all of the warp's lanes.
_COLLECTIVE = {"shfl", "vote", "elect", "bar", "barrier", "wgmma", "stmatrix", "ldmatrix"}
_COLLECTIVE |= {"redux", "mma"}
_IGNORED = {"fence", "prefetch", "setmaxnreg", "griddepcontrol"}
_HALVES = {f"b{2 * bits}": (np.uint64(bits), np.uint64((1 << bits) - 1)) for bits in (16, 32)}
_BLOCKED = object()


def _wide(values):
    values = np.asarray(values).astype(np.uint64)
    return values if values.shape == (32,) else np.full(32, values)


class Warp:
    def __init__(self, block, index):
        self.block, self.index, self.grid = block, index, block.grid
        self.lanes_at = {0: ALL_LANES}
        self.registers = self.grid.symbols | {
            "%tid.x": _wide(32 * index + LANES),
            "%laneid": _wide(LANES),
            "%ctaid.x": _wide(block.index),
            "%nctaid.x": _wide(len(self.grid.blocks)),
            "__dynamic_shmem__0": _wide(block.rank << RANK_SHIFT | SHARED_BASE),
        }
        self._waiting_for, self._copies, self._votes = None, [], []
        self._mmas, self._stores = collections.deque([[]]), collections.deque([[]])

    def describe(self):
        where = [self.grid.program.instructions[pc].text for pc in self.lanes_at]
        return f"block {self.block.index} warp {self.index}: {where}"

    def step(self):
        """Run one instruction, and return `False` if none can run."""
        for pc in sorted(self.lanes_at):
            guard, parts, operands, _ = self.grid.program.instructions[pc]
            op, lanes = parts[0], self.lanes_at[pc]
            if len(self.lanes_at) > 1 and (op in _COLLECTIVE or parts[:2] == ("mbarrier", "wait")):
                continue
            self.active = lanes & (self.read(guard) != 0) if guard else lanes
            moves = {pc + 1: lanes}
            if op in ("bra", "ret", "exit"):
                moves = {pc + 1: lanes & ~self.active}
                if op == "bra":
                    target = self.grid.program.labels[operands[0]]
                    moves[target] = moves.get(target, False) | self.active
            elif op not in _IGNORED and (not guard or self.active.any()):
                handler = getattr(self, f"_{op}", self._compute)
                if handler(parts, *operands) is _BLOCKED:
                    continue
            del self.lanes_at[pc]
            for target, moved in moves.items():
                if moved is lanes and target not in self.lanes_at:
                    self.lanes_at[target] = lanes
                elif moved.any():
                    joined = self.lanes_at.get(target, False) | moved
                    self.lanes_at[target] = ALL_LANES if joined.all() else joined
            require(self.lanes_at or not any(self._stores), "exited while a store was reading")
            return True
        return False

    def read(self, operand):
        if isinstance(operand, tuple):
            return sum(map(self.read, operand))
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return _wide(self.read(operand[1:]) == 0)
        if operand[0] not in "-0123456789":
            return JUNK
        number = int(operand[2:], 16) if operand[:2] == "0f" else int(operand.rstrip("U"), 0)
        return self.registers.setdefault(operand, _wide(np.uint64(number % (1 << 64))))

    def write(self, name, value):
        if self.active is ALL_LANES:
            self.registers[name] = _wide(value)
        else:
            self.registers[name] = np.where(self.active, _wide(value), self.read(name))

    def _each(self, *operands):
        """The operands' values in each active lane."""
        return zip(*(self.read(operand)[self.active].tolist() for operand in operands), strict=True)

    def _compute(self, parts, target, *sources):
        half, mask = _HALVES.get(parts[-1], (0, 0))
        if isinstance(target, list):
            value = self.read(sources[0])
            self.write(target[0], value & mask)
            self.write(target[1], value >> half & mask)
        elif isinstance(sources[0], list):
            low, high = map(self.read, sources[0])
            self.write(target, low & mask | (high & mask) << half)
        else:
            self.write(target, compute(parts, [self.read(source) for source in sources]))

    def _createpolicy(self, parts, target, _):
        self.write(target, 0)

    def _mapa(self, parts, target, address, rank):
        require((self.read(rank)[self.active] < self.grid.cluster).all(), "no such block")
        offset = self.read(address) % np.uint64(1 << RANK_SHIFT)
        self.write(target, offset | self.read(rank) << np.uint64(RANK_SHIFT))

    # Across lanes and warps

    def _shfl(self, parts, target, value, lane, limits, _):
        kept = self.read(limits).astype(np.int64) >> 8 & 31
        lane = self.read(lane).astype(np.int64) & 31 & ~kept | LANES & kept
        self.write(target, self.read(value)[LANES ^ lane if "bfly" in parts else lane])

    def _vote(self, parts, target, predicate, _):
        self.write(target, sum(1 << int(lane) for lane in LANES[self.read(predicate) != 0]))

    def _redux(self, parts, target, value, _):
        require(parts[2] == "or", "only a reduction by or is modelled")
        self.write(target, np.bitwise_or.reduce(self.read(value)))

    def _fragments(self, names, kind):
        """The 16-bit values of a tensor core's operand, by register, row and K."""
        words = np.stack([self.read(name) for name in names]).astype(np.uint32)
        return decode(words.view(np.uint16), kind).reshape(len(names), 8, 8)

    def _mma(self, parts, targets, tall, wide, sums):
        a, b = (self._fragments(names, parts[-2]) for names in (tall, wide))
        product = np.stack([a[half] @ b[0].T + a[2 + half] @ b[1].T for half in (0, 1)])
        terms = product.reshape(2, 32, 2).transpose(0, 2, 1).reshape(4, 32)
        terms += decode(np.stack([self.read(name) for name in sums]), "f32")
        self.registers.update(zip(targets, encode(terms, "f32"), strict=True))

    def _elect(self, parts, targets, _):
        self.write(targets.split("|")[1], LANES == 0)

    def _bar(self, parts, *operands):
        if "warp" in parts:
            return None
        if "red" not in parts:
            return self._sync(*operands)
        target, number, threads, condition = operands
        if self._waiting_for is None:
            self._votes.append(self.read(condition).any())
        if self._sync(number, threads) is _BLOCKED:
            return _BLOCKED
        voters = self.block.warps[self.index & -4 :][:4]
        return self.write(target, any(warp._votes[len(self._votes) - 1] for warp in voters))

    def _sync(self, number, threads=None):
        warps = int(self.read(threads)[0]) // 32 if threads else len(self.block.warps)
        return self._meet(self.block.meetings[int(self.read(number)[0])], warps)

    def _barrier(self, parts, *operands):
        if "cluster" not in parts:
            return self._bar(parts, *operands)
        warps = len(self.block.warps) * self.grid.cluster
        return self._meet(self.block.peers[0].meetings[-1], warps) if "wait" in parts else None

    def _meet(self, arrived, warps):
        if self._waiting_for is None:
            self._waiting_for = (len(arrived) // warps + 1) * warps
            arrived.append(self)
            self.grid.progress = True
        if len(arrived) < self._waiting_for:
            return _BLOCKED
        self._waiting_for = None
        return None

    def _mbarrier(self, parts, *operands):
        if parts[1] == "init":
            for address, count in self._each(*operands):
                self.block.barriers[address % (1 << RANK_SHIFT)] = Barrier(count, count)
        elif parts[1] == "wait":
            address, parity = next(self._each(*operands))
            return _BLOCKED if self.block.barrier(address).phase & 1 == parity & 1 else None
        else:
            for address, *due in self._each(*operands[1:]):
                self.block.barrier(address).update(1, *due)
        return None

    # Memory

    def _ld(self, parts, targets, address, _policy=None):
        targets = targets if isinstance(targets, list) else [targets]
        if "param" in parts:
            return self.write(targets[0], self.grid.arguments[address[0]])
        size = int(parts[-1][1:]) // 8
        addresses = self.read(address)[self.active]
        data = np.zeros((32, len(targets) * size), np.uint8)
        if "global" in parts:
            data[self.active] = self.grid.memory.read(addresses, data.shape[1])
        else:
            data[self.active] = self.block.shared[self.block.places(addresses, data.shape[1])]
        for target, column in zip(targets, data.view(f"u{size}").T, strict=True):
            self.write(target, column)
        return None

    def _bytes_of(self, sources, kind):
        sources = sources if isinstance(sources, list) else [sources]
        words = np.stack([self.read(source) for source in sources], axis=1)
        return words.astype(f"u{int(kind[1:]) // 8}").view(np.uint8)[self.active]

    def _st(self, parts, address, sources, barrier=None):
        data, addresses = self._bytes_of(sources, parts[-1]), self.read(address)[self.active]
        if "global" in parts:
            self.grid.memory.write(addresses, data)
        elif barrier is None:
            self.block.shared[self.block.places(addresses, data.shape[1])] = data
        else:
            for (at, signal), row in zip(self._each(address, barrier), data, strict=True):
                peer = self.block.peers[at >> RANK_SHIFT]
                self.grid.later(peer.deliver, peer.places(np.array(at), len(row)), row, signal)

    def _atom(self, parts, target, address, amount):
        ((at, added),) = self._each(address, amount)
        old = self.grid.memory.read(np.array([at]), 4).view(np.uint32)
        self.grid.memory.write(np.array([at]), (old + np.uint32(added)).view(np.uint8))
        self.write(target, old[0, 0])

    def _stmatrix(self, parts, address, sources):
        matrices = self._bytes_of(sources, "b32").view(np.uint16).reshape(8, 4, 4, 2)
        rows = matrices.transpose(2, 0, 1, 3).reshape(4, 8, 8)
        rows = rows.transpose(0, 2, 1) if "trans" in parts else rows
        data = np.ascontiguousarray(rows).reshape(32, 8).view(np.uint8)
        self.block.shared[self.block.places(self.read(address), 16)] = data

    def _ldmatrix(self, parts, targets, address):
        rows = self.block.shared[self.block.places(self.read(address), 16)]
        rows = rows.view(np.uint16).reshape(4, 8, 8)
        rows = rows.transpose(0, 2, 1) if "trans" in parts else rows
        words = np.ascontiguousarray(rows).reshape(4, 64).view(np.uint32)
        for target, word in zip(targets, words, strict=True):
            self.write(target, word)

    def _cp(self, parts, *operands):
        if "bulk" not in parts:
            self._thread_copy(parts, *operands)
        elif "commit_group" in parts:
            self._stores.append([])
        elif "wait_group" in parts:  # as late as the hardware may read
            while len(self._stores) > int(operands[0]) + 1:
                for store in self._stores.popleft():
                    store()
        elif "prefetch" not in parts:
            require(self.active.sum() == 1, "several lanes issue one TMA copy")
            (self._tma_store if parts[5] == "global" else self._tma_load)(parts, *operands)

    def _thread_copy(self, parts, *operands):
        """Model `cp.async`, whose copies land as late as they may: at their arrival or wait."""
        if "mbarrier" in parts:
            copies, self._copies = self._copies, []
            self.grid.later(self._land, copies, next(self._each(*operands))[0], self.active.sum())
        elif "wait_all" in parts:
            copies, self._copies = self._copies, []
            self._land(copies)
        else:
            (shared, source, _, zero), size = map(self.read, operands[:4]), int(operands[2])
            places = self.block.places(shared[self.active], size)
            data = np.zeros((32, size), np.uint8)
            if (read := self.active & (zero == 0)).any():
                data[read] = self.grid.memory.read(source[read], size)
            self.block.shared[places] = 0xFF
            self._copies.append((places, data[self.active]))

    def _land(self, copies, barrier=None, arrivals=0):
        for places, data in copies:
            self.block.shared[places] = data
        if arrivals:
            self.block.barrier(barrier).update(arrivals)

    def _box(self, tensor, shared):
        ((handle, *at),) = self._each(tensor[0], *tensor[1])
        ((address,),) = self._each(shared)
        at = decode(np.array(at, np.uint64), "s32").tolist()
        return self.grid.tensor_maps[handle].box_at(at, address % (1 << RANK_SHIFT))

    def _tma_load(self, parts, shared, tensor, barrier, *rest):
        addresses, inside, places = self._box(tensor, shared)
        data = np.zeros(places.shape, np.uint8)
        if inside.any():
            data[inside] = self.grid.memory.read(addresses[inside], places.shape[1])
        multicast = "multicast::cluster" in parts
        ranks = next(self._each(rest[0]))[0] if multicast else 1 << self.block.rank
        for peer in self.block.peers:
            if ranks >> peer.rank & 1:
                peer.shared[places] = 0xFF  # the write may land at any moment from now on
                self.grid.later(peer.deliver, places, data, next(self._each(barrier))[0])

    def _tma_store(self, parts, tensor, shared, *_):
        addresses, inside, places = self._box(tensor, shared)
        data = self.block.shared[places]
        units = inside.reshape(-1, 16 // places.shape[1])  # the hardware clips no finer
        inside = units.any(axis=1).repeat(units.shape[1])

        def finish():
            require((self.block.shared[places] == data).all(), "a buffer changed under its store")
            if inside.any():
                self.grid.memory.write(addresses[inside], data[inside])

        self._stores[-1].append(finish)

    # WGMMA

    def _wgmma(self, parts, *operands):
        if parts[1] == "commit_group":
            self._mmas.append([])
        elif parts[1] == "wait_group":
            while len(self._mmas) > int(operands[0]) + 1:
                for places, seen in self._mmas.popleft():
                    unchanged = (self.block.shared.view(seen.dtype)[places] == seen).all()
                    require(unchanged, "a stage changed under its WGMMA")
        elif parts[1] == "mma_async":
            sums, a, b, accumulate, _, _, a_transposed, b_transposed = (*operands, "0", "0")[:8]
            rows = 16 * (self.index % 4) + np.arange(16)
            if isinstance(a, list):  # in registers, and so with no flag of its own
                low, high, low_later, high_later = self._fragments(a, parts[-1])
                tall, b_transposed = np.block([[low, low_later], [high, high_later]]), a_transposed
            else:
                tall = self._matrix(a, rows, a_transposed == "1", parts[-1])
            wide = self._matrix(b, np.arange(2 * len(sums)), b_transposed == "1", parts[-1])
            product = (tall @ wide.T).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3)
            product = product.reshape(len(sums), 32)
            if self.read(accumulate)[0]:
                product = product + decode(np.stack([self.read(name) for name in sums]), "f32")
            self.registers.update(zip(sums, encode(product, "f32"), strict=True))

    def _matrix(self, descriptor, rows, mn_major, kind):
        bits = int(self.read(descriptor)[0])
        require(bits >> 62 == 1, "only the 128-byte swizzle is modelled")
        start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        size = 1 if kind == "e4m3" else 2
        rows, k = rows[:, None], np.arange(32 // size)
        if mn_major:
            offsets = rows // 64 * leading + rows % 64 * 2 + k // 8 * stride + k % 8 * 128
        else:
            offsets = rows // 8 * stride + rows % 8 * 128 + size * k
        places = swizzled(start + offsets, 128) // size
        seen = self.block.shared.view(f"u{size}")[places]
        self._mmas[-1].append((places, seen))
        return decode(seen, kind)
