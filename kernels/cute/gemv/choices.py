"""The tokens' choices, which every warp reads for itself, so that nothing is sorted.

Lanes 4t to 4t + 3 hold token t's choices. The *live* experts, which some token chose, are numbered
in order. An expert's *members* are a mask of the lanes that hold a choice of it.
"""

import functools
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.kernels.cute.gemv.variant import Variant
from gemmtune.kernels.cute.sm90 import formats, ptx


class Choices(NamedTuple):
    """Lane i has a bit for each live expert from 32 i on, and counts those `through` its last."""

    ids: tuple[Int32, ...]  # -1 where there is no such expert
    bits: Int32
    through: Int32
    live: Int32


def choose(condition: Boolean, x: Int32 | int, y: Int32 | int) -> Int32:
    return Int32(cutlass.select_(condition, Int32(x), Int32(y)))


def _own_slots(tokens: Int32, v: Variant) -> list[tuple[Int64, Boolean]]:
    """The places of this lane's choices in a [T, k] tensor, and whether each exists."""
    token, first = cute.arch.lane_idx() >> 2, cute.arch.lane_idx() & 3
    choices = [first + start for start in range(0, v.top_k, 4)]
    return [(Int64(token * v.top_k + c), (token < tokens) & (c < v.top_k)) for c in choices]


def _read_id(address: Int64, exists: Boolean, v: Variant) -> Int32:
    given = ptx.load_after_wait(address, exists)
    exists &= Uint32(given) < v.experts
    if v.id_bytes == 8:
        exists &= ptx.load_after_wait(address + 4, exists) == 0
    return choose(exists, given, -1)


def read_choices(address: Int64, tokens: Int32, v: Variant) -> Choices:
    ids = [_read_id(address + slot * v.id_bytes, it, v) for slot, it in _own_slots(tokens, v)]
    lane, bits, through, live = cute.arch.lane_idx(), Int32(0), Int32(0), Int32(0)
    for word in range(-(-v.experts // 32)):
        own = (choose(it >> 5 == word, Int32(1) << (it & 31), 0) for it in ids)
        mask = functools.reduce(operator.or_, own)
        mask = ptx.asm("redux.sync.or.b32 $0, $1, -1;", mask, results=[Int32])
        live += cute.arch.popc(mask)
        bits, through = choose(lane == word, mask, bits), choose(lane >= word, live, through)
    return Choices(tuple(ids), bits, through, live)


def read_routing_weights(address: Int64, tokens: Int32, v: Variant) -> tuple[Any, ...]:
    """The weights of this lane's choices."""
    size = ITEM_BYTES[v.routing_dtype]
    words = (ptx.load_global(address + at * size, it, 8 * size) for at, it in _own_slots(tokens, v))
    return tuple(formats.widen(word, v.routing_dtype) for word in words)


def _count_lanes(condition: Boolean) -> Int32:
    return cute.arch.popc(cute.arch.vote_ballot_sync(condition))


def live_expert(choices: Choices, number: Int32) -> tuple[Int32, Int32]:
    """The `number`-th live expert, and its members."""
    word = _count_lanes(choices.through <= number)
    bits, through = (cute.arch.shuffle_sync(it, word) for it in (choices.bits, choices.through))
    above = cute.arch.popc(bits & Int32(-2) << cute.arch.lane_idx())
    expert = 32 * word + _count_lanes(through - above <= number)
    chose = functools.reduce(operator.or_, (it == expert for it in choices.ids))
    return expert, cute.arch.vote_ballot_sync(chose)


def is_member(members: Int32, token: Int32) -> Boolean:
    return members >> 4 * token & 15 != 0


def own_tokens() -> tuple[Int32, Int32]:
    """The tokens of this lane's sums."""
    first = 2 * (cute.arch.lane_idx() & 3)
    return first, first + 1


def weights_for(choices: Choices, weights: tuple[Any, ...], expert: Int32) -> list[Float32]:
    """What each of `own_tokens` multiplies an expert's result by. It may have chosen it twice."""
    total = Float32(0)
    for given, weight in zip(choices.ids, weights, strict=True):
        total += Float32(cutlass.select_(given == expert, weight, Float32(0)))
    for distance in (1, 2):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    return [cute.arch.shuffle_sync(total, 4 * token) for token in own_tokens()]
