"""Lists a pass's launches by running it on stand-ins, which have a layout and no memory.

A stand-in is a meta tensor that claims to be on the GPU, and whose `data_ptr` is an `Address`, not
a number. So a dry run can touch no memory, and no address can reach a kernel unseen. Whatever is
not known to be harmless ends it with `NotListableError`.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmtune.kernels.launch_list import (
    Launcher,
    LaunchList,
    Layout,
    Listing,
    NotListableError,
    listing,
)

KNOWN_ALIGNMENT = 16  # every run's inputs have the same addresses modulo this
BLOCK_BYTES = 512  # torch's allocator aligns and rounds to this, and so does the workspace
LEAST_ADDRESS = 1 << 32  # a number from here on may be an address that no stand-in gave

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These give a tensor's metadata, or else a tensor, which must then be a view.
_READS = {
    *("__len__", "_is_zerotensor", "dim", "dtype", "element_size", "is_contiguous", "is_neg"),
    *("itemsize", "layout", "ndim", "numel", "shape", "size", "stride"),
    *("__getitem__", "as_strided", "contiguous", "detach", "expand", "flatten", "float", "mT"),
    "view",
}


@dataclass(eq=False)
class _Buffer:
    """The memory of an input or of an allocation."""

    layout: Layout
    size: int
    misalignment: int = 0
    overlaps: set["_Buffer"] = field(default_factory=set)  # in time


@dataclass(frozen=True, eq=False)
class Address:
    """A place in a buffer or, with `describe`, what that makes of the place."""

    buffer: _Buffer
    offset: int
    describe: Callable[[int], Any] | None = None

    def described(self, describe: Callable[[int], Any]) -> "Address":
        return replace(self, describe=describe)

    def __add__(self, offset: int) -> "Address":
        return replace(self, offset=self.offset + offset)

    def __mod__(self, alignment: int) -> int:
        if KNOWN_ALIGNMENT % alignment:
            raise NotListableError(f"it depends on an address modulo {alignment}")
        return (self.buffer.misalignment + self.offset) % alignment

    def __and__(self, mask: int) -> int:
        return self % (mask + 1)

    def __eq__(self, other: object) -> bool:
        raise NotListableError("it compares addresses")


class _StandIns(TorchFunctionMode):
    """Answers for the stand-ins, and notes which of their buffers are alive together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive: weakref.WeakKeyDictionary[Any, _Buffer] = weakref.WeakKeyDictionary()

    def add(self, tensor: Tensor, misalignment: int = 0) -> _Buffer:
        storage = tensor.untyped_storage()
        buffer = _Buffer(_layout(tensor), storage.nbytes(), misalignment, set(self._alive.values()))
        for other in buffer.overlaps:
            other.overlaps.add(buffer)
        self._alive[storage] = buffer
        return buffer

    def address(self, tensor: Tensor) -> Address:
        if (buffer := self._alive.get(tensor.untyped_storage())) is None:
            raise NotListableError("it uses a copy, or a tensor from elsewhere")
        return Address(buffer, int(tensor.storage_offset()) * tensor.itemsize)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if name in _ALLOCATIONS and kwargs.get("device", self._device) == self._device:
            self.add(tensor := function(*args, **kwargs | {"device": "meta"}))
            return tensor
        if name == "data_ptr":
            return self.address(args[0])
        if name in ("device", "get_device", "is_cuda"):
            answers = {"device": self._device, "is_cuda": self._device.type == "cuda"}
            return answers.get(name, self._device.index)
        if name not in _READS:
            raise NotListableError(f"it calls torch's {name}")
        if isinstance(result := function(*args, **kwargs), Tensor):
            self.address(result)
        return result


def listed(
    run: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[LaunchList, list[Any]]:
    """The launches of `run(inputs)`, and the plans of its GEMMs. Nothing is launched.

    It must depend only on the inputs' layouts and alignments. Raises `NotListableError`.
    """
    mode, met = _StandIns(inputs[0].device), Listing()
    like = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in inputs]
    buffers = [
        mode.add(stand_in, tensor.data_ptr() % KNOWN_ALIGNMENT)
        for stand_in, tensor in zip(like, inputs, strict=True)
    ]
    token = listing.set(met)
    try:
        with mode:
            if like[0].device.type == "meta":
                raise NotListableError("torch's function modes are switched off")
            results = run(like)
    finally:
        listing.reset(token)
    numbers = []
    for result in results:
        address = mode.address(result)
        if address.offset or address.buffer.layout != _layout(result):
            raise NotListableError("it returns a view")
        buffers += [] if address.buffer in buffers else [address.buffer]
        numbers.append(buffers.index(address.buffer))
    used = [it.buffer for *_, given in met.launches for it in given if type(it) is Address]
    starts, size = _packed([buffer for buffer in dict.fromkeys(used) if buffer not in buffers])
    places = {buffer: (number, 0) for number, buffer in enumerate(buffers)}
    places |= {buffer: (len(buffers), start) for buffer, start in starts.items()}
    layouts = [buffer.layout for buffer in buffers[len(inputs) :]]
    layouts += [((size,), (1,), torch.uint8)] if starts else []
    function = _as_function(met.launches, places, len(inputs), layouts, numbers)
    return LaunchList(layouts, function), met.plans


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _packed(buffers: list[_Buffer]) -> tuple[dict[_Buffer, int], int]:
    """Where each buffer starts in one workspace, and its size.

    Two share memory only if the pass freed one before it allocated the other, when torch's
    allocator could have given them the same too.
    """
    spans: dict[_Buffer, tuple[int, int]] = {}
    for buffer in sorted(buffers, key=lambda it: -it.size):
        start, size = 0, -(-buffer.size // BLOCK_BYTES) * BLOCK_BYTES
        for other_start, other_end in sorted(spans[it] for it in buffer.overlaps & spans.keys()):
            if other_start < start + size:
                start = max(start, other_end)
        spans[buffer] = start, start + size
    size = max((end for _, end in spans.values()), default=0)
    return {buffer: start for buffer, (start, _) in spans.items()}, size


def _as_function(
    launches: list[tuple[Launcher, int, list[Any]]],
    places: dict[_Buffer, tuple[int, int]],
    inputs: int,
    layouts: list[Layout],
    results: list[int],
) -> Callable[..., list[Tensor]]:
    """Write the launches out as Python, which takes half the time of a loop over them.

    Tensors are numbered: the `inputs`, then those that each run allocates. `places` has each
    buffer's tensor, and its offset in that.
    """
    names: dict[str, Any] = {}

    def named(value: object) -> str:
        names[name := f"value{len(names)}"] = value
        return name

    def expression(argument: object) -> str:
        if type(argument) is Address:
            number, start = places[argument.buffer]
            address = f"at{number} + {start + argument.offset:d}".removesuffix(" + 0")
            return f"{named(argument.describe)}({address})" if argument.describe else address
        if isinstance(argument, float):
            return named(argument)
        if isinstance(argument, int) and argument < LEAST_ADDRESS:
            return f"{argument:d}"
        raise NotListableError("a kernel's argument may be an address from elsewhere")

    given = ", ".join(f"at{number}" for number in range(inputs))
    lines = ["def run(empty, inputs, addresses):", f"[{given}] = addresses"]
    for number, layout in enumerate(layouts, inputs):
        lines.append(f"at{number} = (made{number} := empty(*{named(layout)})).data_ptr()")
    for launch, blocks, arguments in launches:
        lines.append(f"{named(launch)}({blocks:d}, [{', '.join(map(expression, arguments))}])")
    tensors = [f"inputs[{number}]" if number < inputs else f"made{number}" for number in results]
    lines.append(f"return [{', '.join(tensors)}]")
    exec(compile("\n    ".join(lines), "<gemmtune's list of launches>", "exec"), names)
    return names.pop("run")
