"""Sites in words, as the report, the page, `status` and `explain` name them. No key holds these."""

import re
from collections.abc import Sequence

from gemmtune.core.dtypes import FP4
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.problem import SUM_ROWS, Site
from gemmtune.core.scaling import Scaling
from gemmtune.core.tally import Layer, Origin


def shape_of(site: Site, rows: int | str = "*") -> str:
    """M, N and K, the groups and the dtype, such as `96x2816x2048 in 64 groups, bfloat16`."""
    if site.call:
        return site.call.describe(rows)
    sizes = "x".join(str(size or rows) for size in (site.m, site.n, site.k))
    if site.form != "dense":
        sizes += f" in {site.groups} groups" if site.ragged else f" in a batch of {site.groups}"
    dtypes = " by ".join(dict.fromkeys((site.a_dtype, "MXFP4" if site.packed else site.b_dtype)))
    return f"{sizes}, {dtypes}" + ("" if site.aligned else ", unaligned")


def work_of(site: Site, *, forward: bool = False) -> str:
    """What a site does besides a plain product, such as `gate and up, SwiGLU`, or "".

    One that is laid out like a weight's gradient is called that, unless it runs `forward`.
    """
    from gemmtune.core.epilogue_words import steps_of  # `--help` must not wait for NumPy

    words = []
    if site.row_axis == "k" and site.form != "batched" and not forward:
        words.append("weight gradient")
    if site.graph.gate:
        words.append("gate and up")
    if site.b_pair:
        words.append("two weight tensors")
    for name, scaling, along in (("a", site.a_scaling, "row"), ("b", site.b_scaling, "column")):
        if scaling and not scaling.packed:
            words.append(f"{name} scaled {_blocks(scaling, along)}")
    return ", ".join([*words, *(steps_of(site.epilogue) if site.epilogue else ())])


def name_of(site: Site, rows: int | str = "*") -> str:
    """The shape and the work in one line."""
    return ": ".join(filter(None, (shape_of(site, rows), work_of(site))))


def role_of(site: Site, origin: Origin) -> str:
    """What only the job knows of a site, such as `down, input gradient`, or ""."""
    if of_biases := _of_biases(site, origin):
        return of_biases
    roles = [_projection(site, origin.layer, origin.backward) if origin.layer else ""]
    if origin.backward and site.row_axis == "m":
        roles.append("input gradient")
    return ", ".join(filter(None, roles))


def work_in_job(site: Site, origin: Origin) -> str:
    """A site's role in a job, and then its work."""
    work = "" if _of_biases(site, origin) else work_of(site, forward=not origin.backward)
    return ", ".join(filter(None, (role_of(site, origin), work)))


def use_of(site: Site, origin: Origin) -> str:
    """The name under which a job reports a site: its module, and any role in that."""
    role = role_of(site, origin)
    return f"{origin.module} ({role})" if role else origin.module


def label_of(label: str, site: Site) -> str:
    """A problem's label, or "" if that only repeats its shape, as an unnamed site's does."""
    is_shape = any(label == site.describe(rows) for rows in re.findall("[0-9]+", label))
    return "" if is_shape else label


def shape_of_operands(shapes: Sequence[Sequence[object]]) -> str:
    """The shapes of a call that has no site, such as `[*, 64] by [4, 64, 32]`."""
    return " by ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)


def _blocks(scaling: Scaling, along: str) -> str:
    if scaling.depth == WHOLE and scaling.outer in (1, WHOLE):
        return f"by {along}" if scaling.outer == 1 else "as a whole"
    return f"in blocks of {scaling.describe()}"


def _of_biases(site: Site, origin: Origin) -> str:
    """The role of one of the narrow products that a layer's biases add to its backward pass."""
    layer, width = origin.layer, site.n if site.row_axis == "m" else site.m
    if layer is None or not origin.backward or width != SUM_ROWS:
        return ""
    if any(SUM_ROWS in it.shape[1:] for it in layer.arguments if it.name.startswith("w_")):
        return ""  # a weight's GEMM may be as narrow
    return "routing weights' gradient" if site.row_axis == "m" else "bias gradient"


def _projection(site: Site, layer: Layer, backward: bool) -> str:
    """Which of the layer's weights a GEMM is of, unless its work says so or its sizes do not."""
    first, down = layer.argument("w_gate_up"), layer.argument("w_down")
    assert first is not None
    assert down is not None
    (_, hidden, inner), is_pair = down.shape, layer.argument("w_up") is not None
    inner *= 2 if down.dtype == FP4 else 1
    is_gated = is_pair or first.shape[1] != inner
    if site.graph.gate:
        return ""
    if site.row_axis == "m":
        sizes = (site.k, site.n) if backward else (site.n, site.k)
        is_down, is_up = sizes == (hidden, inner), sizes == (inner << is_gated, hidden)
    else:  # a weight's gradient is laid out like the weight
        is_down, is_up = (
            (site.m, site.n) == it.shape[1:][:: -1 if it.transposed else 1] for it in (down, first)
        )
    return "" if is_down == is_up else "down" if is_down else "gate and up" if is_gated else "up"
