"""One warp's step: 16 rows of an expert's weights, times the inputs of its members.

The weights go straight from memory into `mma.sync`'s tall operand. Lane 4g + q loads 16 bytes of
each segment, from rows g and g + 8 of the tile. That permutes K, so the inputs are read in the same
order, with token g's in those lanes. A lane's four sums are its two rows by its two `own_tokens`.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from gemmtune.core.dtypes import E4M3, ITEM_BYTES, LARGEST
from gemmtune.core.scaling import LEAST_AMAX
from gemmtune.kernels.cute.gemv.choices import is_member, own_tokens
from gemmtune.kernels.cute.gemv.variant import SEGMENT_BYTES, TILE, Variant
from gemmtune.kernels.cute.sm90 import decode, formats, ptx
from gemmtune.kernels.cute.sm90.pointwise import OPS

_WORDS = "{$0, $1, $2, $3}"
_CLEAR = "".join(f"mov.b32 ${word}, 0; " for word in range(4))
_ROUND = 256  # the inputs that a warp quantises at once, 8 to a lane


class Row(NamedTuple):
    """Where one of a lane's two rows begins: its own part of the values, and the scales."""

    values: Int64
    scales: Int64


class Inputs(NamedTuple):
    """Token 0's inputs, the bytes between tokens, and this warp's place in shared memory."""

    address: Int64
    stride: Int64
    shared: Int32


class Step(NamedTuple):
    """The loaded words of both rows for each segment, and their scales.

    In FP8 there is one for each period. Packed weights have one for a lane's part of each segment.
    """

    words: list[list[list[Int32]]]
    scales: list[list[Int32]]


def row_at(values: Int64, scales: Int64, expert: Int32, row: Int32, v: Variant) -> Row:
    w = v.weights
    values += (Int64(expert) * w.strides[0] + Int64(row) * w.strides[1]) * w.item_bytes
    if w.scaling:
        block = row >> w.scaling.outer.bit_length() - 1
        place = Int64(expert) * w.scale_strides[0] + Int64(block) * w.scale_strides[1]
        scales += place * ITEM_BYTES[w.scaling.dtype]
    return Row(values + Int64(16 * (cute.arch.lane_idx() & 3)), scales)


def rows_at(values: Int64, scales: Int64, expert: Int32, row: Int32, v: Variant) -> list[Row]:
    """A lane's two rows in one tensor. A constant distance between them saves registers."""
    w, first = v.weights, row_at(values, scales, expert, row, v)
    if w.scaling is None or v.apart < TILE <= w.scaling.outer:
        scales = first.scales
    elif v.apart % w.scaling.outer == 0:
        blocks = v.apart // w.scaling.outer
        scales = first.scales + blocks * w.scale_strides[1] * ITEM_BYTES[w.scaling.dtype]
    else:
        scales = row_at(values, scales, expert, row + v.apart, v).scales
    return [first, Row(first.values + Int64(v.apart * w.strides[1] * w.item_bytes), scales)]


def _inside(k: Int32, v: Variant) -> Boolean:
    return k < v.weights.k if v.weights.k % v.step_k else Boolean(True)


def _own_k(k: Int32, segment: int, v: Variant) -> Int32:
    return k + segment * v.segment_k + (cute.arch.lane_idx() & 3) * (v.segment_k // 4)


def _load(address: Int64, when: Boolean) -> list[Int32]:
    text = f"{_CLEAR}@$5 ld.global.v4.b32 {_WORDS}, [$4];"
    return ptx.asm(text, address, when, results=[Int32] * 4)


def _stream(address: Int64, when: Boolean, policy: Int64, v: Variant) -> list[Int32]:
    text = f"ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {_WORDS}, [$4], $5;"
    text = f"{_CLEAR}@$6 {text}" if v.weights.k % v.step_k else text
    return ptx.asm(text, address, policy, when, results=[Int32] * 4)


def _scale(row: Row, k: Int32, v: Variant) -> Int32:
    """The bits of a row's scale at `k`."""
    scaling = v.weights.scaling
    assert scaling is not None
    size, block = ITEM_BYTES[scaling.dtype], k >> scaling.depth.bit_length() - 1
    step = v.weights.scale_strides[2] * size
    return ptx.load_global(row.scales + Int64(block) * step, _inside(k, v), 8 * size)


def load_step(rows: list[Row], k: Int32, policy: Int64, v: Variant) -> Step:
    """Start to load the weights from `k` on. Those past the end are zeros."""

    def segment(row: Row, number: int) -> list[Int32]:
        address = (
            row.values
            + Int64(k * v.weights.item_bytes >> v.weights.packed)
            + number * SEGMENT_BYTES
        )
        return _stream(address, _inside(_own_k(k, number, v), v), policy, v)

    words = [[segment(row, number) for number in range(v.segments)] for row in rows]
    starts = [k + start for start in range(0, v.step_k, v.period)] if v.period else []
    if v.weights.packed:
        starts = [_own_k(k, number, v) for number in range(v.segments)]
    return Step(words, [[_scale(row, start, v) for start in starts] for row in rows])


def _in_halves(words: list[Int32]) -> list[Int32]:
    """Words of four e4m3 values as words of two in float16, since `mma.sync` has no FP8."""
    convert = "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} }}"
    return [half for word in words for half in ptx.asm(text, word, results=[Int32] * 2)]


def _add_segment(sums: list, step: Step, segment: int, inputs: list[Int32], v: Variant) -> list:
    kind, (low, high) = ptx.PTX_TYPES[v.input_dtype], (row[segment] for row in step.words)
    if v.period:
        kind, (low, high, inputs) = "f16", map(_in_halves, (low, high, inputs))
    elif v.weights.packed:
        scales = [decode.factors(row[segment]) for row in step.scales]
        low, high = map(decode.all_pairs, (low, high), scales)
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    text += f" {_WORDS}, {{$4, $5, $6, $7}}, {{$8, $9}}, {_WORDS};"
    for i in range(0, len(inputs), 2):
        words = low[i], high[i], low[i + 1], high[i + 1], inputs[i], inputs[i + 1]
        sums = ptx.asm(text, *words, *sums, results=[Float32] * 4, tied=4)
    return sums


def _quotient(x: Float32, y: Float32, inverse: Float32) -> Float32:
    """`x / y` from a near inverse, corrected so that a tie falls as in a true division."""
    near = x * inverse
    return ptx.fma(ptx.fma(near, OPS["neg"](y), x), inverse, near)


def _quantised(words: list[Int32], v: Variant) -> tuple[list[Int32], Float32]:
    """A lane's 8 inputs in e4m3, and their scale, as `scaling.quantised` defines them."""
    x = [formats.widen(word, v.input_dtype, high) for word in words for high in (False, True)]
    amax = functools.reduce(OPS["maximum"], map(OPS["abs"], x), Float32(LEAST_AMAX))
    for bit in range((v.period // 8).bit_length() - 1):
        amax = OPS["maximum"](amax, cute.arch.shuffle_sync_bfly(amax, 1 << bit))
    scale = _quotient(amax, Float32(LARGEST[E4M3]), Float32(1 / LARGEST[E4M3]))
    inverse = ptx.asm("rcp.approx.ftz.f32 $0, $1;", scale, results=[Float32], pure=True)
    x = [_quotient(value, scale, inverse) for value in x]
    pairs = [formats.narrow_pair(x[i], x[i + 1], E4M3) for i in range(0, 8, 2)]
    return [pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16], scale


def _quantise_token(inputs: Inputs, token: Int32, k: Int32, v: Variant) -> None:
    """Put a token's inputs for one step in the warp's shared memory, quantised."""
    source = inputs.address + Int64(token) * inputs.stride + 2 * Int64(k)
    to = inputs.shared + token * v.token_bytes
    owns = [start + 8 * cute.arch.lane_idx() for start in range(0, v.step_k, _ROUND)]
    loaded = [_load(source + Int64(2 * at), (at < v.step_k) & _inside(k + at, v)) for at in owns]
    for at, words in zip(owns, loaded, strict=True):
        values, scale = _quantised(words, v)
        scale_at = v.step_k + 4 * (at >> v.period.bit_length() - 1)
        text = "@$5 st.shared.v2.b32 [$0], {$1, $2}; @$5 st.shared.f32 [$3], $4;"
        ptx.asm(text, to + at, *values, to + scale_at, scale, at < v.step_k)


@cute.jit
def _quantise_members(inputs: Inputs, members: Int32, k: Int32, v: Constexpr) -> None:
    cute.arch.sync_warp()
    while members != 0:
        token = ptx.asm("bfind.u32 $0, $1;", members, results=[Int32], pure=True) >> 2
        _quantise_token(inputs, token, k, v)
        members = members & (Int32(1) << 4 * token) - 1
    cute.arch.sync_warp()


def _add_quantised(sums: list, step: Step, inputs: Inputs, v: Variant) -> list:
    """Add a step of FP8 operands, a period at a time."""
    assert v.weights.scaling is not None
    lane, segments = cute.arch.lane_idx(), v.period // v.segment_k
    own = inputs.shared + (lane >> 2) * v.token_bytes + 16 * (lane & 3)
    scales = [inputs.shared + token * v.token_bytes + v.step_k for token in own_tokens()]
    for period in range(v.segments // segments):
        terms = [Float32(0)] * 4
        for segment in range(period * segments, (period + 1) * segments):
            words = ptx.load_words(own + segment * SEGMENT_BYTES)
            terms = _add_segment(terms, step, segment, words, v)
        by_token = [ptx.load_floats(address + 4 * period, 1)[0] for address in scales]
        by_row = [formats.widen(row[period], v.weights.scaling.dtype) for row in step.scales]
        factors = [first * second for first in by_row for second in by_token]
        sums = [*map(ptx.fma, terms, factors, sums)]
    return sums


def add_step(sums: list, step: Step, inputs: Inputs, members: Int32, k: Int32, v: Variant) -> list:
    """Add a step's products to a lane's sums. Those of tokens that are no members are arbitrary."""
    if v.period:
        _quantise_members(inputs, members, k, v)
        return _add_quantised(sums, step, inputs, v)
    token = cute.arch.lane_idx() >> 2
    own = inputs.address + Int64(token) * inputs.stride + 2 * Int64(_own_k(k, 0, v))
    wanted = [is_member(members, token) & _inside(_own_k(k, i, v), v) for i in range(v.segments)]
    parts = range(0, v.segment_k // 2, 16)  # the bytes of a lane's inputs to a segment
    loaded = [
        [word for part in parts for word in _load(own + (2 * i * v.segment_k + part), when)]
        for i, when in enumerate(wanted)
    ]
    for segment, words in enumerate(loaded):
        sums = _add_segment(sums, step, segment, words, v)
    return sums
