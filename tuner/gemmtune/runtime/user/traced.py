"""A user's kernel under `torch.compile`: one opaque op, which picks its config when it is called.

The op takes the launch's tensors and integers, with those that a callable grid closes over. All
else is in a recipe, which stays in this process and puts the launch together again.
"""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from triton.language import dtype as _triton_dtype

from gemmtune.core.errors import UnsupportedError
from gemmtune.kernels.user.definition import Arguments
from gemmtune.torch_compat import constant_under_dynamo, hidden_from_dynamo, specialized
from gemmtune.torch_compat.closures import open_function, opened

if TYPE_CHECKING:
    from gemmtune.runtime.user.autotune import Autotuned

Slot = tuple[Any, ...]  # where a value comes from: its kind, and then whatever that kind needs

_library = torch.library.Library("gemmtune", "FRAGMENT")
_library.define(
    "launch(str recipe, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
LAUNCH = torch.ops.gemmtune.launch.default

_numbers = itertools.count()
_kernels: weakref.WeakValueDictionary[int, Autotuned] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    """How to rebuild a traced launch from the op's arguments.

    `grid` is the grid itself or, for a function with this `code`, its defaults and closure.
    """

    kernel: Autotuned
    args: Slot
    kwargs: tuple[tuple[str, Slot], ...]
    grid: Slot
    code: types.CodeType | None
    scope: dict[str, Any]

    def build(
        self, read: Sequence[Tensor], written: Sequence[Tensor], sizes: Sequence[int]
    ) -> tuple[Any, tuple[Any, ...], Arguments]:
        """Rebuild the grid, the positional arguments and the named ones."""
        supply: dict[str, Iterator[Any]] = {
            "read": iter(read),
            "written": iter(written),
            "size": iter(sizes),
        }
        args = _fill(self.args, supply)
        kwargs = {name: _fill(slot, supply) for name, slot in self.kwargs}
        grid = _fill(self.grid, supply)
        if self.code is not None:
            defaults, cells = grid
            closure = tuple(map(types.CellType, cells))
            grid = types.FunctionType(self.code, self.scope, None, defaults, closure)
        return grid, args, kwargs


recipes: dict[str, Recipe] = {}


def enrol(kernel: Autotuned) -> int:
    """Register a kernel, and return a number for it that Dynamo can treat as a constant."""
    _kernels[number := next(_numbers)] = kernel
    return number


def launch(kernel: Autotuned, grid: Any, args: Sequence[Any], kwargs: Arguments) -> None:
    """Under Dynamo, turn a launch into a call of the op, or else into a graph break."""
    written, names = _written(specialized(kernel.number)), kernel.arg_names
    taken: dict[str, list[Any]] = {"read": [], "written": [], "size": [], "other": []}
    tensors: list[str] = []

    def take(name: str, value: Any) -> Slot:
        role = "written" if name in written else "read"
        before = len(taken[role])
        slot = _take(value, role, taken)
        if value is None or len(taken[role]) > before:
            tensors.append(name)
        return slot

    positional = ("tuple", *[take(names[place], value) for place, value in enumerate(args)])
    named = tuple([(name, take(name, value)) for name, value in kwargs.items()])
    is_function = not isinstance(grid, (tuple, list))
    parts = _take(open_function(grid) if is_function else grid, "shape", taken)
    undeclared = _stores_elsewhere(specialized(kernel.number), tuple(tensors))
    if undeclared or taken["other"] or parts == ("constant", None):
        # What the op cannot carry or declare runs between two graphs.
        return _launch_outside(kernel, grid, args, kwargs)
    recipe = _write_recipe(specialized(kernel.number), positional, named, parts, is_function)
    return LAUNCH(recipe, taken["read"], taken["written"], taken["size"])


def _take(value: Any, role: str, taken: dict[str, list[Any]]) -> Slot:
    """Add a value to the op's arguments in `taken`, and return the slot that will find it again."""
    if isinstance(value, Tensor):
        if role == "shape":  # a grid can ask nothing else of it without a sync
            return "shape", value.dtype, _take(tuple(value.shape), role, taken)
        taken[role].append(value)
        return (role,)
    if value is None or isinstance(value, (bool, str, torch.dtype, types.ModuleType)):
        return "constant", value
    if isinstance(value, (int, torch.SymInt)):
        taken["size"].append(value)
        return ("size",)
    if isinstance(value, (float, torch.SymFloat)):
        return "constant", specialized(value)
    if isinstance(value, (tuple, list)) and not hasattr(type(value), "_fields"):
        return ("tuple", *[_take(item, role, taken) for item in value])
    if not isinstance(value, _triton_dtype):
        taken["other"].append(value)
    return "constant", value


def _fill(slot: Slot, supply: dict[str, Iterator[Any]]) -> Any:
    """The value of a slot, from the op's arguments."""
    kind = slot[0]
    if kind == "constant":
        return slot[1]
    if kind == "tuple":
        return tuple(_fill(part, supply) for part in slot[1:])
    if kind == "shape":
        return torch.empty(_fill(slot[2], supply), dtype=slot[1], device="meta")
    return next(supply[kind])


@constant_under_dynamo
def _written(number: int) -> tuple[str, ...]:
    return tuple(sorted(_kernels[number].definition.access.written))


@constant_under_dynamo
def _stores_elsewhere(number: int, tensors: tuple[str, ...]) -> bool:
    return _kernels[number].definition.stores_elsewhere(tensors)


@constant_under_dynamo
def _write_recipe(number: int, args: Slot, kwargs: Any, grid: Slot, is_function: bool) -> str:
    """Store a recipe and return its name, which is the same in each run, for Inductor's caches."""
    kernel = _kernels[number]
    code, scope = opened() if is_function else (None, {})
    name = f"{kernel.definition.name}#{len(recipes)}"
    recipes[name] = Recipe(kernel, args, kwargs, grid, code, scope)
    return name


@hidden_from_dynamo
def _launch_outside(kernel: Autotuned, grid: Any, args: Sequence[Any], kwargs: Arguments) -> None:
    kernel.launch(grid, args, kwargs)


@hidden_from_dynamo
def _run(name: str, read: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
    if name not in recipes:
        raise UnsupportedError(f"the launch {name} was traced in another process: compile it here")
    recipe = recipes[name]
    recipe.kernel.launch(*recipe.build(read, written, sizes))


_library.impl("launch", _run, "CompositeExplicitAutograd")
# As in eager mode, autograd does not see what a Triton kernel does.
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(LAUNCH, lambda *arguments: None, lib=_library)
