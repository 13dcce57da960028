"""Taking back the random numbers that an epilogue drew while it was recorded.

A function that is not fused runs again on the real product, and must then draw the same numbers.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.tape import StopRecordingError
from gemmtune.torch_compat import cached_constant


@cached_constant
def is_random(name: str) -> bool:
    """Whether the torch function of this name may draw random numbers."""
    name = name.partition(".")[0]  # as in `rand_like.default`
    if "dropout" in name or name == "gumbel_softmax":  # written in Python, with no op of the name
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def state_restorer(value: Any) -> Callable[[], None] | None:
    """A function that restores a Python or NumPy generator, if `value` is or holds one."""
    value = getattr(value, "__self__", value) if type(value) in _METHODS else value
    if value is random or (isinstance(value, random.Random) and type(value) is not _SYSTEM):
        return functools.partial(value.setstate, value.getstate())
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    if value is numpy or isinstance(value, numpy.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, numpy.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


_METHODS = (type(random.random), type(random.uniform))
_SYSTEM = random.SystemRandom


def _rewind(generator: torch.Generator, after: Tensor, before: Tensor) -> None:
    """Undo an op's draws, unless another thread has drawn since, whose numbers would repeat."""
    if torch.equal(generator.get_state(), after):
        generator.set_state(before)


class Draws:
    """The generators that one recording has drawn from, and their states before it."""

    def __init__(self) -> None:
        self._restorers: list[Callable[[], Any]] = []
        self.irreversible = ""  # what a recording under Dynamo did, which stays in its graph

    def call(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch op that may draw. While a CUDA graph is captured, no state can be read."""
        own = kwargs.get("generator")
        generators = [torch.default_generator if own is None else own]
        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                raise StopRecordingError("random numbers")
            generators += torch.cuda.default_generators if own is None else ()
        before = [generator.get_state() for generator in generators]
        result = op(*args, **kwargs)
        for generator, state in zip(generators, before, strict=True):
            self.note([functools.partial(_rewind, generator, generator.get_state(), state)])
        return result

    def note(self, restorers: Iterable[Callable[[], Any]]) -> None:
        self._restorers += restorers

    def take_back(self) -> None:
        """Restore the generators. Under Dynamo that cannot be done, and this raises instead."""
        if self.irreversible:
            raise InputError(
                f"the epilogue {self.irreversible}, and is not fused, so a compiled graph would "
                "do that twice: do it outside the function"
            )
        while self._restorers:
            self._restorers.pop()()
