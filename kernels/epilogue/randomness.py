"""Taking back the random numbers that an epilogue drew while it was recorded.

A function that is not fused runs again on the real product, and must then draw the same numbers.
Only torch's draws can be taken back, since a mode sees each of them.
"""

import random
import sys
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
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


def is_python_generator(value: Any) -> bool:
    """Whether `value` is one of Python's or NumPy's generators with a state, or a method of one."""
    value = value.__self__ if type(value) in (BuiltinMethodType, MethodType) else value
    if value is random or isinstance(value, random.Random):
        return type(value) is not random.SystemRandom
    if (numpy := sys.modules.get("numpy.random")) is None:
        return False
    return value is numpy or isinstance(value, numpy.RandomState | numpy.Generator)


class Draws:
    """The generators that one recording has drawn from, and their states before it.

    `may_run_again` says that the caller runs the function on the real product if it is not fused.
    """

    def __init__(self, may_run_again: bool = False) -> None:
        self.may_run_again = may_run_again
        self._states: list[tuple[torch.Generator, Tensor, Tensor]] = []  # before and after an op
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
            self._states.append((generator, state, generator.get_state()))
        return result

    def take_back(self) -> None:
        """Restore the generators. Under Dynamo that cannot be done, and this raises instead."""
        if self.irreversible:
            raise InputError(
                f"the epilogue {self.irreversible}, and is not fused, so a compiled graph would "
                "do that twice: do it outside the function"
            )
        while self._states:
            generator, before, after = self._states.pop()
            # If another thread has drawn since, its numbers would repeat.
            if torch.equal(generator.get_state(), after):
                generator.set_state(before)
