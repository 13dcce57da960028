"""Sites of contiguous tensors, and the sites of their gradients."""

from typing import Literal

from gemmtune.core.dtypes import ITEM_BYTES, InputDtype
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Form, Site, row_axis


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
) -> Site:
    """The site that the ops report for freshly allocated tensors of these sizes."""
    sizes = {"m": m, "n": n, "k": k}
    widths = [sizes[a_major] * ITEM_BYTES[dtype], sizes[b_major] * ITEM_BYTES[dtype]]
    for c in epilogue.captures if epilogue else ():
        if epilogue and c.by_column and (c.by_row or c.per_group) and c.grain[1] == 1:
            widths.append(epilogue.shape_of(c, m, n)[1] * ITEM_BYTES[c.dtype])
    aligned = all(width % 16 == 0 for width in widths)
    rows = row_axis(form, a_major, b_major)
    static_m, static_n, static_k = (None if axis == rows else sizes[axis] for axis in "mnk")
    return Site(
        form, dtype, static_m, static_n, static_k, groups, a_major, b_major, aligned, epilogue
    )


def gradient_sites(site: Site, rows: int) -> dict[str, Site]:
    """The sites of `dx = dy @ w` and `dw = dy.T @ x`, for `y = x @ w.T` with `w` stored [N, K]."""
    if site.form == "ragged_n" or site.row_axis != "m" or site.a_major + site.b_major != "kk":
        raise InputError(
            f"--backward needs a forward GEMM with weights stored [N, K], not {site.describe()}: "
            "list its gradients as problems of their own"
        )
    _, n, k = site.sizes(rows)
    wgrad: Form = "ragged_k" if site.ragged else site.form
    return {
        "dgrad": contiguous_site(site.form, site.dtype, rows, k, n, site.groups, "k", "n"),
        "wgrad": contiguous_site(wgrad, site.dtype, n, k, rows, site.groups, "m", "n"),
    }
