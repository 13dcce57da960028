"""The parts of the backward pass that are not products. They take symbolic sizes too."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.epilogue import WHOLE, Capture, Epilogue, Output
from gemmtune.core.errors import InputError
from gemmtune.core.keys import canonical_json
from gemmtune.core.problem import Form, Site
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.epilogue.autodiff import (
    Derivative,
    derive,
    is_differentiable,
    outputs_that_reach,
    with_product,
)
from gemmtune.kernels.epilogue.evaluate import Offsets, evaluate
from gemmtune.kernels.epilogue.formats import unblocked
from gemmtune.kernels.epilogue.split import check_passes
from gemmtune.kernels.layout import DTYPE_NAMES, output_layout
from gemmtune.kernels.tl.finish import Finish
from gemmtune.runtime.checks import PLAIN_TYPES
from gemmtune.runtime.devices import device_spec, loading_on, runs_triton
from gemmtune.runtime.sites import captured_layout, graph_of, interned_site
from gemmtune.torch_compat import in_memory, ops_are_watched, surely


@dataclass(frozen=True)
class Saving:
    """What a forward call runs and saves. `wanted` has the product, then each captured tensor."""

    epilogue: str  # with the product as one more output, if it is needed
    user_outputs: int
    wanted: tuple[bool, ...]
    product_output: int | None = None
    reads: tuple[int | None, ...] = ()
    differentiable: tuple[bool, ...] = ()  # the user's outputs that reach a wanted gradient

    def kept(self, outs: Sequence[Tensor], captures: Sequence[Tensor]) -> list[Tensor | None]:
        """The product and the captured tensors, with `None` for those that are not read."""
        product = None if self.product_output is None else outs[self.product_output]
        return [product, *[c if 1 + i in self.reads else None for i, c in enumerate(captures)]]


@functools.lru_cache(maxsize=1024)
def saving_for(epilogue: str, dtype: torch.dtype, wanted: tuple[bool, ...]) -> Saving:
    """Work out what the backward pass of an epilogue reads, so that only that is saved."""
    if not epilogue:
        return Saving("", 1, wanted)
    graph = graph_of(epilogue)
    given = tuple(is_differentiable(output) for output in graph.outputs)
    reads = _derivative(epilogue, dtype, given, wanted, False)[0].reads
    differentiable = outputs_that_reach(graph, wanted)
    if 0 not in reads:  # such as a bias or a residual
        return Saving(epilogue, len(given), wanted, None, reads, differentiable)
    extended, output = with_product(graph, DTYPE_NAMES[dtype])
    return Saving(canonical_json(extended), len(given), wanted, output, reads, differentiable)


@functools.lru_cache(maxsize=1024)
def _derivative(
    epilogue: str,
    dtype: torch.dtype,
    given: tuple[bool, ...],
    wanted: tuple[bool, ...],
    masked: bool,
) -> tuple[Derivative, str]:
    """An epilogue's derivative, and its graph as JSON, or "" if no kernel can run that."""
    derivative = derive(graph_of(epilogue), DTYPE_NAMES[dtype], given, wanted, masked)
    try:
        if derivative.graph is not None:
            check_passes(derivative.graph)
    except InputError:
        return derivative, ""  # too large for a kernel
    return derivative, canonical_json(derivative.graph)


def constant_outputs(saving: Saving, outs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs that no wanted gradient passes through."""
    return [out for out, has in zip(outs, saving.differentiable, strict=False) if not has]


def through_epilogue(
    saving: Saving,
    dtype: torch.dtype,
    kept: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    scalars: Sequence[float],
    shapes: Sequence[Sequence[int]],
    ragged_form: Form | None,
    offs: Tensor | None,
    family: str | None,
    sum_groups: Callable[[Tensor], Tensor],
) -> list[Tensor | None]:
    """Compute the gradients of the product and the captured tensors, which have these `shapes`."""
    graph, (shape, *capture_shapes) = graph_of(saving.epilogue), shapes
    if not graph.plain:
        grads = [_as_matrix(g, graph, o, shape) for g, o in zip(grads, graph.outputs, strict=True)]
    given = tuple(grad is not None for grad in grads)
    masked = ragged_form in ("ragged_m", "ragged_n")
    derivative, text = _derivative(saving.epilogue, dtype, given, saving.wanted, masked)
    values: list[Any] = [*kept, *grads, None]
    if derivative.graph is not None:
        if len(values) - 1 in derivative.reads:
            assert offs is not None
            values[-1] = live_mask(shape, offs, ragged_form)
        captures = [values[number] for number in derivative.reads[1:] if number is not None]
        if derivative.reads[0] is None:
            like = next(grad for grad in grads if grad is not None)
            source = like.new_empty((), dtype=torch.float32).expand(shape)
        else:
            source = values[derivative.reads[0]]
        offsets = Offsets.of(ragged_form, offs)
        if text and _can_fuse(source, captures, family, derivative.reads[0] is not None):
            values += _fused(text, source, captures, scalars, ragged_form, offs)
        else:
            values += evaluate(derivative.graph, source.float(), captures, scalars, offsets)
    grad, *terms = (None if number is None else values[number] for number in derivative.results)
    sums: list[Tensor | None] = []
    for term, capture, capture_shape in zip(terms, graph.captures, capture_shapes, strict=True):
        if term is not None and capture.per_group:
            term = sum_groups(term)
        elif term is not None and masked and not graph.plain:
            assert offs is not None
            term = _without_tail(term, capture, offs, ragged_form)
        sums.append(None if term is None else _sum_to(term, capture_shape))
    return [grad, *sums]


def _as_matrix(
    grad: Tensor | None, graph: Epilogue, output: Output, shape: Sequence[int]
) -> Tensor | None:
    """An output's gradient, taken out of the blocked layout if it is in it."""
    if grad is None or not output.blocked:
        return grad
    rows, columns = graph.shape_of(output, shape[-2], shape[-1])
    return unblocked(grad, columns)[..., :rows, :columns]


def _without_tail(term: Tensor, capture: Capture, offs: Tensor, form: Form | None) -> Tensor:
    """Zero a captured tensor's gradient past the last offset."""
    step = capture.grain[0 if form == "ragged_m" else 1]
    if step == WHOLE:  # the sum has left it out
        return term
    return term.where(live_mask(term.shape, (offs + (step - 1)) // step, form), 0)


def live_mask(shape: Sequence[int], offs: Tensor, form: Form | None) -> Tensor:
    """A mask that is true before the last offset: a column for ragged M, a row for ragged N."""
    end = offs[-1] if offs.shape[0] else 0
    live = torch.arange(shape[0 if form == "ragged_m" else 1], device=offs.device) < end
    return live[:, None] if form == "ragged_m" else live


def _sum_to(term: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum a gradient over the axes along which a tensor of this shape was broadcast."""
    extra = term.dim() - len(shape)
    axes = [*range(extra), *[extra + i for i, size in enumerate(shape) if surely(size == 1)]]
    if not axes:
        return term
    total = term.sum(axes, keepdim=True)
    return total.squeeze(tuple(range(extra))) if extra else total


def _can_fuse(
    source: Tensor, captures: Sequence[Tensor], family: str | None, is_read: bool
) -> bool:
    """Whether one kernel may run the derivative. Compilers and autograd need torch's ops."""
    if ops_are_watched() or torch.is_grad_enabled():
        return False
    if any(type(tensor) not in PLAIN_TYPES for tensor in (source, *captures)):
        return False
    if not runs_triton(source.device, family) or source.numel() == 0:
        return False
    if not is_read:
        return True
    m, n = source.shape[-2:]
    *groups, row, column = source.stride()
    aligned = source.data_ptr() % 16 == 0 and row * source.itemsize % 16 == 0
    return column == 1 and groups in ([], [m * row]) and (aligned or n % 8 != 0)


def _fused(
    text: str,
    source: Tensor,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    ragged_form: Form | None,
    offs: Tensor | None,
) -> list[Tensor]:
    """Run a derivative's graph in one kernel, with `source` as its accumulator."""
    source, offs, *captures = map(in_memory, (source, offs, *captures))
    m, n = source.shape[-2:]
    groups = source.shape[0] if source.dim() == 3 else 1
    extents, aligned = captured_layout(text, captures, m, n)
    # Of this site only the layout of the outputs matters, so it leaves out what varies.
    fields: tuple[Any, ...] = ("batched" if source.dim() == 3 else "dense", None, n, 1)
    if ragged_form is not None:
        fields = ("ragged_k", 1, n, None) if source.dim() == 3 else ("ragged_m", None, n, 1)
    if ragged_form is not None and offs is not None and not graph_of(text).plain:
        sizes = {"ragged_m": (None, n, 1), "ragged_n": (m, None, 1), "ragged_k": (m, n, None)}
        fields, groups = (ragged_form, *sizes[ragged_form]), offs.shape[0]
    fields = (fields[0], DTYPE_NAMES[source.dtype], *fields[1:], groups, "k", "k", aligned)
    finish = _finish(interned_site(fields, text, extents), source.device)
    # Autograd has made the gradients' device current.
    return finish(source, 1, Operands(source, source, offs, captures, scalars), torch.empty_strided)


@functools.lru_cache(maxsize=1024)
def _finish(site: Site, device: torch.device) -> Finish:
    with loading_on(device):
        return Finish(site, device_spec(device), site.dtype)


def is_transposed(operand: Tensor) -> bool:
    """Whether a matrix is stored column by column."""
    if surely(operand.shape[-2] == 1):
        return not surely(operand.stride(-1) == 1) and not surely(operand.shape[-1] == 1)
    unit_rows = surely(operand.stride(-2) == 1)
    return unit_rows and (surely(operand.shape[-1] == 1) or not surely(operand.stride(-1) == 1))


def as_operand(grad: Tensor, ragged: bool) -> Tensor:
    """An incoming gradient, copied if the fast kernels cannot take its strides, as a sum's."""
    strides = grad.stride()
    usable = surely(strides[-1] == 1) or (not ragged and surely(strides[-2] == 1))
    usable = usable and not any(surely(stride == 0) for stride in strides)
    if usable and not (ragged and surely(strides[-2] * grad.itemsize % 16 != 0)):
        return grad
    if not ragged:
        return grad.clone(memory_format=torch.contiguous_format)
    n = grad.shape[-1]
    row = output_layout("ragged_m", 1, 1, n, grad.itemsize)[1][0]
    return padded(grad, row - n)


def padded(matrix: Tensor, extra: int) -> Tensor:
    """A row-major copy with `extra` unused elements after each row."""
    if surely(extra == 0):
        return matrix.clone(memory_format=torch.contiguous_format)
    return torch.nn.functional.pad(matrix, (0, extra)).contiguous().narrow(-1, 0, matrix.shape[-1])
