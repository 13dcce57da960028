"""Which part of an epilogue runs in the GEMM, and which in the kernels after it."""

import dataclasses
import functools

from gemmtune.core.epilogue import FINE, WHOLE, Epilogue, Grain, Node, Output
from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels.epilogue.split import Passes, passes_of
from gemmtune.kernels.tl.scales import applied, mma_dtype, sums_slices_apart

# The epilogues of a GEMM that stores its product. A pair's tile holds a strip of each half.
_SUMS = Epilogue.identity("float32")
_SUMS_OF_HALVES = Epilogue(
    (Node("acc", half=0), Node("acc", half=1)),
    (Output(0, "float32", FINE, "concatenated", 1),),
    gate="concatenated",
)


def _largest_tile(site: Site) -> Grain:
    if mma_dtype(site, H100) == "float32":
        return 64, 64
    if "folded" in applied(site):
        return 64, 128
    if site.packed:
        return 128, 128
    if sums_slices_apart(site):
        wide = site.graph.reach[0] <= 64 and site.a_dtype == site.b_dtype
        return (64, 256) if wide else (128, 128)
    return 128, 256


def _passes(site: Site, tile: Grain) -> Passes:
    rows, columns = tile
    return passes_of(site.graph, (rows, site.graph.width(columns)), site.m, site.n)


def finish_passes(site: Site) -> Passes:
    """The passes that apply the site's epilogue to a stored product."""
    return _passes(site, (128, 256))


@functools.lru_cache(maxsize=1024)
def gemm_passes(site: Site) -> Passes | None:
    """The passes of which the GEMM runs the first, or `None` if it must store the product.

    It must if a reduction that is wider than a tile feeds back, or if blocks lie along a ragged
    axis, where tiles start with their group and so cut through them.
    """
    rows, columns = _largest_tile(site)
    passes = _passes(site, (1 if site.form == "ragged_m" else rows, columns))
    first = passes.steps[0]
    graph = first.graph
    if passes.rereads or (site.form == "ragged_n" and not site.graph.plain):
        return None
    if site.form == "ragged_m":
        tall = any(output.grain[0] > 1 for output in graph.outputs)
        tall |= any(capture.varies[0] not in (1, WHOLE) for capture in graph.captures)
        if tall or any(graph.outputs[fold.output].grain == FINE for fold in first.folds):
            return None
    return passes


@functools.lru_cache(maxsize=1024)
def fused_site(site: Site) -> Site:
    """The site, with only the epilogue that the GEMM itself runs."""
    if site.graph.plain:
        return site
    passes = gemm_passes(site)
    if passes is None:
        return storing_site(site)
    return dataclasses.replace(site, epilogue=passes.steps[0].graph)


def storing_site(site: Site) -> Site:
    """The site whose GEMM only stores its sums, in fp32."""
    return dataclasses.replace(site, epilogue=_SUMS_OF_HALVES if site.b_pair == "n" else _SUMS)
