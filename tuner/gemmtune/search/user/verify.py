"""Checking a user's kernel against its reference or, if it has none, against another config."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate
from gemmtune.kernels.user.arguments import grid_of, tensors_in
from gemmtune.kernels.user.kernel import UserLaunch, UserOperands
from gemmtune.kernels.user.loading import loaded_for
from gemmtune.search.user.inputs import answer_of, distinct, make_arguments
from gemmtune.search.verify.guard_bands import checksum

# Of an element's magnitude plus its tensor's rms. `tl.dot` rounds float32 to TF32 by default.
TOLERANCES = {torch.bfloat16: 2.0**-5, torch.float16: 2.0**-7}
FINE_TOLERANCE = 2.0**-8
FLOAT8_TOLERANCE = 2.0**-2
CHUNK_ELEMENTS = 1 << 25

Results = dict[str, Tensor]  # by argument

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _FaultError(Exception):
    """A launch gave a wrong result, or wrote where it may not."""


class UserExpected:
    """The inputs and right results of a user's kernel. Each check restores every tensor."""

    def __init__(self, site: Site, load: Load, device: torch.device) -> None:
        assert site.call is not None
        self.site, self.damaged = site, False
        self.definition = definition = loaded_for(site.call)
        arguments = make_arguments(definition, site.call, load.rows, device)
        self.operands = UserOperands(arguments, grid_of(site.call, load.rows))
        whole = tensors_in(arguments)
        self._tensors = {name: distinct(tensor) for name, tensor in whole.items()}
        written = [name for name in self._tensors if name in definition.access.written]
        if not written:
            raise InputError("it is not seen to store to any tensor: list one in restore_value")
        self._initial = {name: self._tensors[name].clone() for name in written}
        self._checksums = {name: checksum(tensor) for name, tensor in self._tensors.items()}
        self._declared = {*definition.reset_to_zero, *definition.restore_value}
        self._suspects = [n for n in written if n in definition.access.read - self._declared]
        self._wanted = self._reference(whole) if definition.reference else {}
        self._peer: Any = None  # the config whose results are wanted

    def unpruned(self) -> list[Candidate]:
        """The configs that the kernel's own pruning leaves for these arguments."""
        definition, arguments = self.definition, self.operands.arguments
        # Whether the job passed an argument by position or by name is not known here.
        keywords = arguments | {"grid": self.operands.grid, "warmup": False}
        return [definition.stored(config) for config in definition.pruned(arguments, keywords)]

    def rehearse(self) -> None:
        """Run the checks with no launch, so that no candidate pays for their first use."""
        self._compare(self._initial, self._initial, "itself")
        self.check_inputs()

    def warm(self, launch: UserLaunch) -> None:
        """Compile the launch for these arguments, on which Triton specialises."""
        launch.warm(self.operands)

    def check(self, launch: UserLaunch) -> str | None:
        """Launch, and say what is wrong with the results, if anything is."""
        try:
            if self.definition.reference:
                self._check_against_reference(launch)
            else:
                self._check_against_peer(launch)
        except _FaultError as fault:
            return str(fault)
        return None

    def check_inputs(self) -> str | None:
        """Put the outputs back as they were, and say what else has changed, if anything has."""
        for name, initial in self._initial.items():
            self._tensors[name].copy_(initial)
        changed = [checksum(t) != self._checksums[name] for name, t in self._tensors.items()]
        for name, is_changed in zip(self._tensors, torch.stack(changed).tolist(), strict=True):
            if is_changed:
                self.damaged = True
                return f"wrote outside {name}" if name in self._initial else f"modified {name}"
        return None

    def reset(self) -> None:
        """Restore the tensors in `reset_to_zero` and `restore_value`, before a timed launch."""
        for name in self._initial.keys() & self._declared:
            self._tensors[name].copy_(self._initial[name])

    def _reference(self, whole: Results) -> Results:
        """Run the user's `reference` on copies of the inputs, and return its outputs."""
        copies = {name: tensor.clone() for name, tensor in whole.items()}
        answer = answer_of(self.definition, "reference", self.operands.arguments | copies)
        if not answer:
            raise InputError("`reference` returned nothing: return each output by its name")
        wanted = {}
        for name, value in answer.items():
            if name not in self._initial:
                raise InputError(f"`reference` returned {name}, which the kernel never stores to")
            tensor = whole[name]
            if not isinstance(value, Tensor) or value.numel() != tensor.numel():
                raise InputError(f"`reference` must give {name} the shape {list(tensor.shape)}")
            kept = value.detach().reshape(tensor.shape)[tuple(map(slice, distinct(tensor).shape))]
            wanted[name] = kept.to(tensor.device, tensor.dtype)
        return wanted

    def _check_against_reference(self, launch: UserLaunch) -> None:
        """Raise `_FaultError` if the launch changes an input or disagrees with the reference."""
        results = self._run(launch)
        for name in self._suspects:
            if name not in self._wanted and not _same_bits(results[name], self._initial[name]):
                raise _FaultError(f"modified its input {name}: list it in restore_value if it may")
        self._compare(results, self._wanted, "the reference")

    def _check_against_peer(self, launch: UserLaunch) -> None:
        """Raise `_FaultError` if the launch stores nothing, or differs from its peer or a rerun."""
        peer = launch.peer or launch
        if peer.config is not launch.config and peer.config is not self._peer:
            self._wanted, self._peer = self._run(peer), peer.config
        results = self._run(launch)
        if all(_same_bits(results[name], initial) for name, initial in self._initial.items()):
            raise _FaultError("stored nothing: give `inputs` if it needs particular values")
        if self._suspects:
            again = self._run(launch, launch)
            for name in self._initial.keys() - self._declared:
                if self._miss(again[name], results[name]):
                    changed = (
                        n for n in self._suspects if not _same_bits(again[n], self._initial[n])
                    )
                    raise _FaultError(
                        f"modified its input {next(changed, name)}, so that a second launch "
                        "differs: list it in restore_value or reset_to_zero if it may"
                    )
        if peer.config is not launch.config:
            self._compare(results, self._wanted, "the first config")

    def _run(self, *launches: Callable[[UserOperands], None]) -> Results:
        """Run the launches in turn, and return copies of the outputs after restoring them."""
        for launch in launches:
            self.reset()
            launch(self.operands)
        results = {name: self._tensors[name].clone() for name in self._initial}
        if fault := self.check_inputs():
            raise _FaultError(fault)
        return results

    def _compare(self, results: Results, wanted: Results, whose: str) -> None:
        for name, values in wanted.items():
            if miss := self._miss(results[name], values):
                raise _FaultError(f"{name} disagrees with {whose}: {miss}")

    def _miss(self, got: Tensor, wanted: Tensor) -> str | None:
        """Describe the first element that is outside the tolerance, if there is one."""
        tolerance = self._tolerance(got)
        wide = torch.float64 if got.itemsize > 2 and got.dtype != torch.float32 else torch.float32
        pieces = [tensor.reshape(-1).split(CHUNK_ELEMENTS) for tensor in (got, wanted)]
        squares, count = 0.0, 0
        for piece in pieces[1]:
            finite = piece.to(wide).nan_to_num(0.0, 0.0, 0.0)
            squares += float(torch.linalg.vector_norm(finite, dtype=torch.float64)) ** 2
            count += int(finite.count_nonzero())  # an output may be sparse, or partly stored to
        floor = tolerance * (squares / max(count, 1)) ** 0.5
        for number, (ours, theirs) in enumerate(zip(*pieces, strict=True)):
            if tolerance or got.is_floating_point():
                ours, theirs = ours.to(wide), theirs.to(wide)
                wrong = ~torch.isclose(ours, theirs, tolerance, floor, equal_nan=True)
            else:
                wrong = ours.view(_BITS[got.itemsize]) != theirs.view(_BITS[got.itemsize])
            if wrong.any():
                first = int(wrong.byte().argmax())
                at = np.unravel_index(number * CHUNK_ELEMENTS + first, tuple(got.shape))
                values = ours[first].item(), theirs[first].item()
                return "element {} is {:.6g}, not {:.6g}".format([*map(int, at)], *values)
        return None

    def _tolerance(self, output: Tensor) -> float:
        """An output's relative tolerance: the user's, or one that suits the dtypes."""
        given = self.definition.tolerance
        if not output.is_floating_point():
            # Rounding may move a quantised value, and never an index, a count or a flag.
            return (given or 0.0) if output.dtype in (torch.int8, torch.uint8) else 0.0
        if given is not None:
            return given
        return FLOAT8_TOLERANCE if output.itemsize == 1 else self._coarsest

    @functools.cached_property
    def _coarsest(self) -> float:
        return max(TOLERANCES.get(t.dtype, FINE_TOLERANCE) for t in self._tensors.values())


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(_BITS[one.itemsize]), other.view(_BITS[other.itemsize]))
