"""Runs an entry on CPU tensors in Triton's interpreter."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gemmtune.core.errors import UnsupportedError
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.tl.binary import device_function
from gemmtune.kernels.tl.codegen import epilogue_function
from gemmtune.kernels.tl.signature import Entry, leaves, mapped

_ONE_AT_A_TIME = threading.Lock()  # the interpreter keeps its state in globals


@functools.cache
def mend_loop_bounds() -> None:
    """Patch Triton 3.6's `int()` of a one-element array, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_item(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_item


@functools.cache
def _mend_masks() -> None:
    """Patch the broadcast of a scalar comparison, whose integers Triton's newest loads refuse."""
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def splat_booleans(builder: Any, kind: Any, value: Any) -> Any:
        spread = splat(builder, kind, value)
        if value.data.dtype == np.bool_:
            spread.data = spread.data.astype(np.bool_)
        return spread

    InterpreterBuilder.create_splat = splat_booleans


@functools.cache
def skip_unread_checks() -> None:
    """Look for overflow after each integer op only if Triton's assertions would report it."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@contextlib.contextmanager
def _patching_once() -> Iterator[None]:
    """Have one launch patch Triton's language once for each module of device functions.

    The interpreter does so at every call of one, which takes most of its time.
    """
    from triton.runtime import interpreter

    patch, scopes = interpreter._patch_lang, {}

    def patch_once(function: Any) -> Any:
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    interpreter._patch_lang = patch_once
    try:
        yield
    finally:
        interpreter._patch_lang = patch


def _as_float32(number: float) -> Any:
    """A number as an fp32 tensor.

    As a Python float it would be a constant, and lose -0.0's sign.
    """
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    with np.errstate(over="ignore"):
        return tl.tensor(TensorHandle(np.array([number], np.float32), tl.float32), tl.float32)


class InterpretedProgram:
    """A `Program` that runs in Triton's interpreter."""

    blocks_per_sm = 1

    def __init__(self, entry: Entry) -> None:
        interpreting = os.environ.get("TRITON_INTERPRET", "0") != "0"
        if not interpreting or type(device_function(entry)).__name__ != "InterpretedFunction":
            raise UnsupportedError(
                "Triton takes CPU tensors only in its interpreter: "
                "set TRITON_INTERPRET=1 before Triton is imported"
            )
        mend_loop_bounds()
        _mend_masks()
        skip_unread_checks()
        self._entry = entry
        self._blocks = [argument.block for _, argument in leaves(entry.arguments) if argument.block]

    def pointer(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return as_bytes(tensor) if tensor.is_floating_point() else tensor

    def describer(
        self, slot: int, shape: tuple[int | None, ...], strides: tuple[int, ...]
    ) -> Callable[[Tensor, int], Any]:
        from triton.tools.tensor_descriptor import TensorDescriptor

        block = self._blocks[slot]
        return lambda tensor, rows: TensorDescriptor(
            self.pointer(tensor), [size or rows for size in shape], [*strides], [*block]
        )

    def launch(self, blocks: int, arguments: Sequence[Any]) -> None:
        entry, flat = self._entry, iter(arguments)
        nested = mapped(
            entry.arguments, lambda a: _as_float32(next(flat)) if a.type == "fp32" else next(flat)
        )
        # Lanes outside the tensor may overflow or divide by zero; they are never stored.
        with _ONE_AT_A_TIME, _patching_once(), np.errstate(all="ignore"):
            device_function(entry)[(blocks,)](
                *nested, V=entry.variant, EPILOGUE=epilogue_function(entry.graph, entry.variant)
            )
