"""Kernels as users write them, sound and faulty. A daemon loads this module by name."""

import torch
import triton
import triton.language as tl

import gemmtune

FINE, WRONG, SILENT, MUTATES, OVERRUNS, FAULTS, HANGS, INVALID, RAGGED = range(9)


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}) for size in sizes]


def by_blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def planted(faults, first=128, growth=1, **options):
    """Doubles `x`, in a way that each config may spoil. Later configs have larger blocks."""
    configs = [
        triton.Config({"FAULT": fault, "BLOCK": first << growth * place})
        for place, fault in enumerate(faults)
    ]

    @gemmtune.autotune(configs, ["n"], **options)
    @triton.jit
    def double(x, out, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(FAULT != 7)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < n)
        if FAULT == 3:
            tl.store(x + at, value + 1, at < n)
        if FAULT == 5:
            tl.store(out + at.to(tl.int64) + (1 << 44), value)
        if FAULT == 6:
            while tl.load(x, volatile=True) < 1e30:
                value += 1
        end = n + 8 if FAULT == 4 else n // 64 * 64 if FAULT == 8 else n
        if FAULT != 2:
            tl.store(out + at, value * (2.1 if FAULT == 1 else 2.0), at < end)

    return double


def doubled(args):
    return {"out": 2 * args["x"]}


def broken_reference(args):
    raise KeyError("weight")


def edit_and_add(configs, named, **keywords):
    configs[0].num_stages += 1
    return [configs[0], triton.Config({"FAULT": FINE, "BLOCK": 512})]


PLANTED = {
    "everything": planted(
        [FINE, WRONG, SILENT, MUTATES, OVERRUNS, FAULTS, INVALID], reference=doubled
    ),
    "hanging": planted([FINE, HANGS], reference=doubled),
    "unrefereed": planted([FINE, FINE, FINE, WRONG, MUTATES, SILENT]),
    "outnumbered": planted([FINE, WRONG, WRONG]),
    "made by pruning": planted(
        [FINE, FINE], prune_configs_by={"early_config_prune": edit_and_add}, reference=doubled
    ),
    "unstorable": planted(
        [FINE, FINE],
        prune_configs_by={"early_config_prune": lambda *a, **k: [triton.Config({"BLOCK": 0.5})]},
    ),
    "discordant": planted([FINE, WRONG]),
    "hopeless": planted([WRONG, SILENT], reference=doubled),
    "ragged": planted([FINE, RAGGED], first=16, growth=6, reference=doubled),
    "all ragged": planted([RAGGED, RAGGED], reference=doubled),
    "pruned away": planted(
        [FINE, FINE], prune_configs_by={"early_config_prune": lambda *a, **k: []}
    ),
    "empty": planted([], space={"FAULT": [FINE], "BLOCK": []}),
    "bad reference": planted([FINE, FINE], reference=broken_reference),
}


@gemmtune.autotune(
    blocks(1024, 4096),
    key=["n"],
    reference=lambda args: {"out": args["x"] * args["factor"]},
)
@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)


def scale(x, factor=2.0):
    out, n = torch.empty_like(x), x.numel()
    scale_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, factor)
    return out


@gemmtune.autotune(
    blocks(64),
    key=["rows"],
    reset_to_zero=["counts"],
    restore_value=["seen"],
    space={"BLOCK": [128, 256], "num_warps": [2, 4]},
    inputs=lambda args: {"ids": torch.randint(len(args["counts"]), args["ids"].shape)},
    reference=lambda args: {
        "counts": args["ids"].bincount(minlength=len(args["counts"])),
        "seen": args["seen"] + 1,
    },
)
@triton.heuristics({"EVEN": lambda args: args["rows"] % args["BLOCK"] == 0})
@triton.jit
def count_kernel(ids, counts, seen, rows, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tl.full([BLOCK], 1, tl.int1) if EVEN else at < rows
    tl.atomic_add(counts + tl.load(ids + at, live), 1, live)
    tl.store(seen + at, tl.load(seen + at, live) + 1, live)


def count(ids, bins, seen):
    counts = torch.zeros(bins, dtype=torch.int32, device=ids.device)
    count_kernel[by_blocks(len(ids))](ids, counts, seen=seen, rows=len(ids))
    return counts


@gemmtune.autotune(
    [triton.Config({"FAULT": fault, "BLOCK": 256}) for fault in (FINE, OVERRUNS, WRONG)],
    key=["n"],
    reset_to_zero=["total"],
    tolerance=0.01,
    reference=lambda args: {"total": args["x"].sum(), "places": torch.arange(args["n"])},
)
@triton.jit
def sum_kernel(x, total, places, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    """One config loads past the end, and one is off by one in its indices."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, (at < n) | (FAULT == 4), 0.0)))
    tl.store(places + at, at + (FAULT == 1), at < n)


def set_blocks(args):
    args["a"].block_shape = [args["BM"], 32]
    args["c"].block_shape = [args["BM"], args["BN"]]


def keep_small(configs, named, **keywords):
    return [c for c in configs if c.kwargs["BM"] <= max(named["M"], 16)]


@gemmtune.autotune(
    [
        triton.Config({"BM": m, "BN": n}, pre_hook=set_blocks)
        for m in (16, 32, 128)
        for n in (32, 64)
    ],
    key=["M", "N", "K"],
    prune_configs_by={"early_config_prune": keep_small},
    reference=lambda args: {"c": args["a"].float() @ args["b"].float()},
)
@triton.jit
def matmul_kernel(a, b, c, M, N, K, bk, bn, OUT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    across = tl.cdiv(N, BN)
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * across, tl.num_programs(0)):
        row, column = tile // across * BM, tile % across * BN
        acc = tl.zeros([BM, BN], tl.float32)
        for k in range(0, K, 32):
            at = (k + tl.arange(0, 32))[:, None] * bk + (column + tl.arange(0, BN))[None, :] * bn
            acc = tl.dot(a.load([row, k]), tl.load(b + at), acc)
        c.store([row, column], acc.to(OUT))


def matmul(a, b):
    """Persistent, with tensor descriptors. N and K are multiples of 64."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    described = [TensorDescriptor.from_tensor(tensor, [16, 32]) for tensor in (a, c)]

    def grid(meta):
        return (min(6, triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"])),)

    matmul_kernel[grid](described[0], b, described[1], m, n, k, *b.stride(), OUT=tl.float16)
    return c
