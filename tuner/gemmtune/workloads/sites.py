"""Sites of contiguous tensors, and the sites of their gradients."""

from dataclasses import replace
from typing import Literal

from gemmtune.core.dtypes import ITEM_BYTES, InputDtype
from gemmtune.core.epilogue import WHOLE, Epilogue, blocks_in
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Form, Site, row_axis
from gemmtune.core.scaling import Scaling, block_along


def contiguous_site(
    form: Form,
    dtype: InputDtype,
    m: int,
    n: int,
    k: int,
    groups: int = 1,
    a_major: Literal["k", "m"] = "k",
    b_major: Literal["k", "n"] = "k",
    epilogue: Epilogue | None = None,
    a_scaling: Scaling | None = None,
    b_scaling: Scaling | None = None,
    b_pair: Literal["n", "k"] | None = None,
) -> Site:
    """The site that the ops report for freshly allocated tensors of these sizes."""
    sizes = {"m": m, "n": n, "k": k}
    widths = [
        sizes[major] * ITEM_BYTES[scaling.values if scaling else dtype]
        for major, scaling in ((a_major, a_scaling), (b_major, b_scaling))
    ]
    for c in epilogue.captures if epilogue else ():
        if epilogue and c.by_column and (c.by_row or c.per_group) and c.grain[1] == 1:
            widths.append(epilogue.shape_of(c, m, n)[1] * ITEM_BYTES[c.dtype])
    aligned = all(width % 16 == 0 for width in widths)
    rows = row_axis(form, a_major, b_major)
    static_m, static_n, static_k = (None if axis == rows else sizes[axis] for axis in "mnk")
    dtype = "float8_e4m3fn" if a_scaling and b_scaling else dtype
    layout = groups, a_major, b_major, aligned, epilogue
    scalings = a_scaling, b_scaling, b_pair
    return refitted(Site(form, dtype, static_m, static_n, static_k, *layout, 0, None, *scalings))


def refitted(site: Site) -> Site:
    """The site with its scalings fitted to its sizes. Each half of a pair has its own scales."""
    n = site.n and site.n // (2 if site.b_pair == "n" else 1)
    k = site.k and site.k // (2 if site.b_pair == "k" else 1)
    return replace(
        site,
        a_scaling=site.a_scaling and fitted(site.a_scaling, site.m, site.k),
        b_scaling=site.b_scaling and fitted(site.b_scaling, n, k),
    )


def fitted(scaling: Scaling, outer: int | None, depth: int | None) -> Scaling:
    """The scaling as the ops read it from the scales of an operand with these sizes.

    A block that covers its axis is `WHOLE`. On the rows, whose size is `None`, one scale for all
    counts as one for each.
    """

    if scaling.packed:
        return scaling

    def along(size: int | None, block: int) -> int:
        return block if size is None else block_along(size, blocks_in(size, block)) or block

    rows = 1 if outer is None and scaling.outer == WHOLE else along(outer, scaling.outer)
    return replace(scaling, outer=rows, depth=along(depth, scaling.depth))


def quantised_site(site: Site, scaling: Scaling) -> Site:
    """The site with `b` scaled so, and each row of `a` scaled in the same blocks of K.

    MXFP4 weights leave `a` as it is.
    """
    m, n, k = site.sizes(1)
    layout = site.groups, site.a_major, site.b_major, site.epilogue
    of_rows = None if scaling.packed else Scaling(1, scaling.depth)
    return contiguous_site(site.form, site.dtype, m, n, k, *layout, of_rows, scaling)


def flipped(scaling: Scaling | None) -> Scaling | None:
    """The scaling of a weight's transpose."""
    return scaling and replace(scaling, outer=scaling.depth, depth=scaling.outer)


def gradient_sites(site: Site, rows: int) -> dict[str, Site]:
    """The sites of `dx = dy @ w` and `dw = dy.T @ x`, for `y = x @ w.T` with `w` stored [N, K].

    If `w` is stored [K, N], so is its gradient. If it is quantised, it has none.
    """
    if site.form == "ragged_n" or site.row_axis != "m" or site.a_major != "k" or site.a_scaling:
        raise InputError(
            f"--backward needs a forward GEMM on plain rows stored [M, K], not {site.describe()}: "
            "list its gradients as problems of their own"
        )
    (_, n, k), form, dtype, groups = site.sizes(rows), site.form, site.dtype, site.groups
    other: Literal["k", "n"] = "n" if site.b_major == "k" else "k"
    scaling = flipped(site.b_scaling)
    sites = {
        "dgrad": contiguous_site(form, dtype, rows, k, n, groups, "k", other, b_scaling=scaling)
    }
    if scaling is None:
        wgrad: Form = "ragged_k" if site.ragged else form
        height, width = (n, k) if site.b_major == "k" else (k, n)
        sites["wgrad"] = contiguous_site(wgrad, dtype, height, width, rows, groups, "m", "n")
    return sites
