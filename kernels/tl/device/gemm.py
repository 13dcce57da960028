"""One GEMM kernel for all five forms, with fp32 accumulation.

Each block takes every `num_programs`-th tile, so the same binary is persistent or not according to
its grid. `V` is a `Variant`, and `EPILOGUE` a generated function.

`a` is (values, scale), as `loads.py` and `scales.py` take them, and a scale is empty if there is
none. `b` holds one such tuple, or two if it is a pair. An output is (TMA descriptor or pointer,
group stride, row stride).

Under a concatenated gate, half of a tile's columns come from each half of N.
"""

import triton
import triton.language as tl

from gemmtune.kernels.tl.device.chain import await_previous, prefetch_weights, wait_if
from gemmtune.kernels.tl.device.loads import load_a, load_b, load_edges, load_gated, load_packed
from gemmtune.kernels.tl.device.scales import column_factor, fold_a, fold_b, row_factor
from gemmtune.kernels.tl.device.store import parts_of, store_tile
from gemmtune.kernels.tl.device.tiles import locate, make_plan, steps_of, steps_of_block


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, acc: "tl.tensor | None", V: tl.constexpr) -> tl.tensor:
    # WGMMA's M is fixed at 64 while its N can be small, so few rows go on N.
    if V.swap_ab:
        x, y = y.T, x.T
    return tl.dot(x, y, acc, input_precision=V.precision)


@triton.jit
def _columns(
    n0: tl.tensor, end: tl.tensor, n: tl.tensor, DOT: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """The (first index, end) of the columns that a tile's first or second dot takes from B."""
    if V.pair == "n":
        along_n = (n0 // 2, n // 2)
    elif V.two_dots:
        along_n = (DOT * (n // 2) + n0 // 2, n)
    else:
        along_n = (n0, end if V.ragged_n else n)
    return along_n


@triton.jit
def _slice_of_b(
    b: tl.tuple, group: tl.tensor, along_n: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """One dot's [K, N] block of B, and the factor that its product takes."""
    if V.b_applied == "decoded":
        y = load_packed(b, group, along_n, along_k, V)
    elif V.gate == "concatenated" and not V.two_dots:
        y = load_gated(b[0], group, along_k, along_n[0], along_n[1], V)
    else:
        y = load_b(b[0], group, along_n, along_k, V)
    if V.b_applied == "folded":
        y = fold_b(y, b[1], group, along_n, along_k, V)
    return y, column_factor(b[1], group, along_n, along_k, V) if V.b_applied == "promoted" else 1.0


@triton.jit
def _slice_of_a(
    a: tl.tuple, group: tl.tensor, along_m: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """An [M, K] block of A, and the factor that its product takes."""
    x = load_a(a[0], group, along_m, along_k, V)
    if V.a_applied == "folded":
        x = fold_a(x, a[1], group, along_m, along_k, V)
    return x, row_factor(a[1], group, along_m, along_k, V) if V.a_applied == "promoted" else 1.0


@triton.jit
def _add_product(acc: tl.tensor, x: tl.tuple, y: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Add the product of two slices, each with its factor."""
    if V.promotes or V.mma_dtype == "float8_e4m3fn":
        acc += _dot(x[0], y[0], None, V) * (x[1] * y[1])
    else:
        acc = _dot(x[0], y[0], acc, V)
        if V.awaits_dots:  # Triton waits for a dot whose result is read
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _multiply(
    acc: "tl.tensor | tl.tuple",
    a: tl.tuple,
    b: tl.tuple,
    group: tl.tensor,
    m0: tl.tensor,
    n0: tl.tensor,
    k0: tl.tensor,
    end: tl.tensor,
    sizes: tl.tuple,
    V: tl.constexpr,
) -> "tl.tensor | tl.tuple":
    """Add one K step to `acc`, which is transposed under swap-AB.

    Under a pair along K, a step takes half of its depth from each of B's tensors.
    """
    _, m, n, k = sizes
    along_m = (m0, end if V.ragged_m else m)
    depth = end if V.ragged_k else k // V.k_halves
    group_a = group if V.a_grouped else group * 0
    group_b = group if V.b_grouped else group * 0
    for half in tl.static_range(V.k_halves):
        for part in tl.static_range(V.block_k // V.k_halves // V.slice_k):
            first = k0 // V.k_halves + part * V.slice_k
            k_of_a, k_of_b = (half * depth + first, half * depth + depth), (first, depth)
            x = _slice_of_a(a, group_a, along_m, k_of_a, V)
            y = _slice_of_b(b[half], group_b, _columns(n0, end, n, 0, V), k_of_b, V)
            if V.two_dots:
                up = _slice_of_b(b[half + V.up], group_b, _columns(n0, end, n, 1, V), k_of_b, V)
                acc = (_add_product(acc[0], x, y, V), _add_product(acc[1], x, up, V))
            else:
                acc = _add_product(acc, x, y, V)
    return acc


@triton.jit
def _deferred(
    acc: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    group: tl.tensor,
    along_m: tl.tuple,
    along_n: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """One dot's finished sums, times the scales that cover all of K."""
    along_k = (group * 0, 1)
    if V.a_applied == "deferred":
        acc *= row_factor(a[1], group if V.a_grouped else group * 0, along_m, along_k, V)
    if V.b_applied == "deferred":
        acc *= column_factor(b[1], group if V.b_grouped else group * 0, along_n, along_k, V)
    return acc


@triton.jit
def _gathered(a: tl.tuple, m0: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """A tile of `a` as pointers to each row's token. Its values end with the table of those."""
    source, _, token_stride, sources = a[0]
    rows = m0 + tl.arange(0, V.block_m)
    tokens = tl.load(sources + rows, rows < end, other=0).to(tl.int64)
    scale = a[1]
    if V.a_outer == 1:
        lines = tl.expand_dims(tokens, 1 if V.a_applied == "folded" else 1 - V.row_axis)
        scale = (scale[0] + lines * scale[2], 0, 0, scale[3])
    return (source + tokens[:, None] * token_stride, 0, 0), scale


@triton.jit
def _zeros(V: tl.constexpr) -> "tl.tensor | tl.tuple":
    if V.swap_ab:
        acc = tl.zeros((V.dot_n, V.block_m), tl.float32)
    else:
        acc = tl.zeros((V.block_m, V.dot_n), tl.float32)
    return (acc, acc) if V.two_dots else acc


@triton.jit
def _store(
    acc: "tl.tensor | tl.tuple",
    a: tl.tuple,
    b: tl.tuple,
    sink: tl.tuple,
    group: tl.tensor,
    slab: tl.tensor,
    m0: tl.tensor,
    n0: tl.tensor,
    end: tl.tensor,
    sizes: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Run the epilogue on a finished tile, and store it in the output's `slab`."""
    _, m, n, _ = sizes
    along_m = (m0, end if V.ragged_m else m)
    along_n = (n0 // 2, n // 2) if V.gate != "" else (n0, end if V.ragged_n else n)
    if V.two_dots:
        gate = _deferred(acc[0], a, b[0], group, along_m, _columns(n0, end, n, 0, V), V)
        up = _deferred(acc[1], a, b[V.up], group, along_m, _columns(n0, end, n, 1, V), V)
        parts = (gate.T, up.T) if V.swap_ab else (gate, up)
    else:
        acc = _deferred(acc, a, b[0], group, along_m, _columns(n0, end, n, 0, V), V)
        parts = parts_of(acc.T if V.swap_ab else acc, V)
    context = (group, along_m[1], along_n[1])
    store_tile(parts, sink, slab, along_m, along_n, context, V.store_parts, V, EPILOGUE)


@triton.jit
def _run_flat(
    a: tl.tuple,
    b: tl.tuple,
    sink: tl.tuple,
    plan: tl.tuple,
    tiles: tl.tensor,
    sizes: tl.tuple,
    band: tl.tensor,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Run all the K steps of all this block's tiles in one loop.

    The pipeline then loads the next tile during the epilogue. Triton's own `flatten` needs every
    tile to have the same number of steps, which ragged K does not give.
    """
    tile = tl.program_id(0) - tl.num_programs(0)
    group, m0, n0, k0, end, last, step = 0, 0, 0, 0, 0, 0, 0
    acc = _zeros(V)
    for _ in tl.range(steps_of_block(plan, tiles, sizes[3], V), num_stages=V.scale_stages):
        # Triton silently stops pipelining if this comes after the dot.
        step = tl.where(step == last, 0, step + 1)
        if step == 0:
            tile += tl.num_programs(0)
            group, m0, n0, k0, end = locate(tile, plan, sizes, band, V)
            last = steps_of(k0, end, sizes[3], V) - 1
        acc = _multiply(acc, a, b, group, m0, n0, k0 + step * V.block_k, end, sizes, V)
        if step == last:
            slab = group if V.out_grouped else group * 0
            _store(acc, a, b, sink, group, slab, m0, n0, end, sizes, V, EPILOGUE)
            acc = _zeros(V)


@triton.jit
def _run_nested(
    a: tl.tuple,
    b: tl.tuple,
    sink: tl.tuple,
    plan: tl.tuple,
    tiles: tl.tensor,
    sizes: tl.tuple,
    band: tl.tensor,
    splits: tl.tensor,
    early: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Run this block's tiles one by one. Under split-K, each split has its own output slab."""
    if V.partials:
        tiles *= splits
    for work in tl.range(tl.program_id(0), tiles, tl.num_programs(0)):
        tile = tl.cast(work, tl.int32)
        group, m0, n0, k0, end = locate(
            tile // splits if V.partials else tile, plan, sizes, band, V
        )
        if V.starts_early:
            prefetch_weights(early, b[0], tile, tiles, group, n0, sizes, V)
            await_previous(V)
        acc = _zeros(V)
        if V.splits_edges:
            if ((k0 | end) % 16 != 0) & (tile % splits == 0 if V.partials else True):
                x = load_edges(a[0], (m0, sizes[1]), (k0, end), V.block_m, V)
                y = load_edges(b[0][0], (n0, sizes[2]), (k0, end), V.block_n, V)
                acc = _dot(x, y.T, None, V)
            k0, end = (k0 + 15) // 16 * 16, end // 16 * 16
        steps = steps_of(k0, end, sizes[3], V)
        slab = group if V.out_grouped else group * 0
        if V.partials:
            split = tile % splits
            share = tl.cdiv(steps, splits)
            k0 += split * share * V.block_k
            steps = tl.minimum(share, steps - split * share)
            slab = slab * splits + split
        rows = _gathered(a, m0, end, V) if V.gather else a
        for step in tl.range(steps, num_stages=V.scale_stages):
            acc = _multiply(acc, rows, b, group, m0, n0, k0 + step * V.block_k, end, sizes, V)
        _store(acc, rows, b, sink, group, slab, m0, n0, end, sizes, V, EPILOGUE)


@triton.jit
def gemm(
    a: tl.tuple,
    b: tl.tuple,
    offs: tl.tensor,
    early: tl.tuple,
    band: tl.tensor,
    splits: tl.tensor,
    sizes: tl.tuple,
    outs: tl.tuple,
    captures: tl.tuple,
    scalars: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """The GEMM kernel. `sizes` is (groups, M, N, K).

    If the kernel can start early, `early` is B as a pointer, and the number of blocks that prefetch
    from it while the previous kernel runs. That is 0 unless B and the offsets are settled.
    """
    if V.starts_early:
        wait_if(early[1] == 0, V)
    else:
        await_previous(V)
    plan, tiles = make_plan(offs, sizes, V)
    sink = (outs, captures, scalars)
    if V.flatten:
        if V.starts_early:
            if early[1] > 0:
                group, _, n0, _, _ = locate(tl.program_id(0), plan, sizes, band, V)
                prefetch_weights(early, b[0], tl.program_id(0), tiles, group, n0, sizes, V)
            await_previous(V)
        _run_flat(a, b, sink, plan, tiles, sizes, band, V, EPILOGUE)
    else:
        _run_nested(a, b, sink, plan, tiles, sizes, band, splits, early, V, EPILOGUE)
        if V.starts_early:
            await_previous(V)  # even with no tile, this kernel must not end before that one
