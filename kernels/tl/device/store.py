"""From an fp32 tile to memory: the epilogue, then TMA or masked stores.

A `sink` is (outputs, captured tensors, scalars). `along_m` and `along_n` are (first index, end).
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _store_output(value, output, group, along_m, along_n, place, V: tl.constexpr):
    out, group_stride, row_stride = output
    if V.tma_store and V.ragged_m:
        i, j, row = to_ragged_indices(along_m[0], along_m[1] - along_m[0], 0)
        out.store([i, j, row, along_n[0]], value.reshape(1, 1, value.shape[0], value.shape[1]))
    elif V.tma_store:
        out.store([group, along_m[0], along_n[0]], value.reshape(1, value.shape[0], value.shape[1]))
    else:
        wide_group, rows, columns, rows_inside, columns_inside = place
        address = out + wide_group * group_stride + rows * row_stride + columns
        tl.store(address, value, rows_inside & columns_inside)


@triton.jit
def _store_part(part, sink, group, along_m, along_n, V: tl.constexpr, EPILOGUE: tl.constexpr):
    outs, captures, scalars = sink
    rows = along_m[0] + tl.arange(0, part.shape[0])[:, None]
    columns = along_n[0] + tl.arange(0, part.shape[1])[None, :]
    place = (
        group.to(tl.int64),
        rows.to(tl.int64),
        columns,
        rows < along_m[1],
        columns < along_n[1],
    )
    values = EPILOGUE(part, place, captures, scalars, V)
    for i in tl.static_range(len(values)):
        _store_output(
            tl.broadcast_to(values[i], part.shape), outs[i], group, along_m, along_n, place, V
        )


@triton.jit
def store_tile(
    tile,
    sink,
    group,
    along_m,
    along_n,
    PARTS: tl.constexpr,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    """Store in `PARTS` column strips. Narrow strips leave more shared memory to the pipeline."""
    if PARTS == 1:
        _store_part(tile, sink, group, along_m, along_n, V, EPILOGUE)
    else:
        left, right = _halves(tile)
        beyond = (along_n[0] + tile.shape[1] // 2, along_n[1])
        store_tile(left, sink, group, along_m, along_n, PARTS // 2, V, EPILOGUE)
        store_tile(right, sink, group, along_m, beyond, PARTS // 2, V, EPILOGUE)


@triton.jit
def finish(source, splits, sizes, outs, captures, scalars, V: tl.constexpr, EPILOGUE: tl.constexpr):
    """Sum `splits` consecutive slabs of `source` in a fixed order, then apply the epilogue."""
    slabs, slab_stride, row_stride = source
    _, m, n, _ = sizes
    tiles_m, tiles_n = tl.cdiv(m, V.block_m), tl.cdiv(n, V.block_n)
    tile = tl.program_id(0)
    group = tile // (tiles_m * tiles_n)
    m0 = tile // tiles_n % tiles_m * V.block_m
    n0 = tile % tiles_n * V.block_n
    rows = m0 + tl.arange(0, V.block_m)[:, None]
    columns = n0 + tl.arange(0, V.block_n)[None, :]
    address = slabs + group.to(tl.int64) * splits * slab_stride
    address += rows.to(tl.int64) * row_stride + columns
    inside = (rows < m) & (columns < n)
    acc = tl.load(address, inside, other=0.0).to(tl.float32)
    for _split in tl.range(1, splits):
        address += slab_stride
        acc += tl.load(address, inside, other=0.0).to(tl.float32)
    _store_part(acc, (outs, captures, scalars), group, (m0, m), (n0, n), V, EPILOGUE)


@triton.jit
def clear_tail(out, row_stride, last_offset, m, n, V: tl.constexpr, EPILOGUE: tl.constexpr):
    """Zero the rows, or for ragged N the columns, that lie past the last offset."""
    live = tl.maximum(tl.load(last_offset), 0)
    first_row = live * 0 if V.ragged_n else tl.minimum(live, m)
    first_column = tl.minimum(live, n) if V.ragged_n else live * 0
    stride = tl.num_programs(0) * V.block_m
    for m0 in tl.range(first_row + tl.program_id(0) * V.block_m, m, stride):
        rows = m0 + tl.arange(0, V.block_m)[:, None]
        for n0 in tl.range(first_column, n, V.block_n):
            columns = n0 + tl.arange(0, V.block_n)[None, :]
            address = out + rows.to(tl.int64) * row_stride + columns
            tl.store(address, 0.0, (rows < m) & (columns < n))
