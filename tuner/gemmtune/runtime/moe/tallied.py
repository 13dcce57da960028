"""Counting the layer's passes for the job's report, with its GEMMs as parts of them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from gemmtune.core.buckets import bucket_of
from gemmtune.core.tally import Argument, Count, Layer, LayerPass
from gemmtune.runtime import places, tally
from gemmtune.runtime.backward import is_transposed
from gemmtune.runtime.moe.plan import LayerPlan, Options
from gemmtune.runtime.moe.tensors import Tensors

BY_TOKEN = ("x", "expert_weights", "expert_ids")

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class _CountedPass:
    layer_pass: LayerPass
    inside: places.Place
    plan: LayerPlan  # so that no other takes its id

    def counts(self, calls: Count) -> Iterable[Count]:
        return [dataclasses.replace(calls, layer_pass=self.layer_pass)]


def tallied(run: Callable[..., T], saving: bool, needs: Sequence[bool] = ()) -> Callable[..., T]:
    """Wrap a forward pass or, with `needs`, a backward pass, so that it is counted."""
    return functools.partial(_count_and_run, run, saving, needs)


def _count_and_run(
    run: Callable[..., T], saving: bool, needs: Sequence[bool], plan: LayerPlan, *call: Any
) -> T:
    place, (t, options) = places.here(), call[:2]
    bucket = bucket_of(t.x.shape[0] if t.expert_ids is None else t.expert_ids.numel())
    key = id(plan), bucket, saving, *needs
    if (counted := place.derived.get(key)) is None:
        names = tuple(name for name, need in zip(t._fields, needs, strict=False) if need)
        is_usual = t.expert_ids is not None and t.w_up is None
        layer = _layer_of(t, options, place.in_transformers and is_usual)
        inside = place.with_origin(layer=layer, backward=bool(names))
        counted = place.derived[key] = _CountedPass(LayerPass(bucket, saving, names), inside, plan)
    tally.count(counted, counted.inside)
    return places.call_at(counted.inside, run, plan, *call)


def _layer_of(t: Tensors, options: Options, in_transformers: bool) -> Layer:
    arguments = tuple(_argument(*named) for named in t._asdict().items() if named[1] is not None)
    activation, scalars = options.activation, tuple(options.scalars)
    return Layer(
        arguments,
        activation,
        scalars,
        options.interleaved,
        options.kernel,
        in_transformers,
        options.ep_size,
    )


def _argument(name: str, tensor: Tensor) -> Argument:
    shape = (0, *tensor.shape[1:]) if name in BY_TOKEN else tuple(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Argument(name, shape, dtype, tensor.dim() == 3 and is_transposed(tensor))
