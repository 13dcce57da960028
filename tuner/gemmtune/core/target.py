"""Where a result holds: the device model, and what each kernel family depends on."""

from dataclasses import dataclass
from functools import cached_property

from gemmtune.core.keys import content_key
from gemmtune.core.stored import Stored

# The built-in kernel families, for code that must not import torch to ask the registry.
LIBRARY = "library"
FAMILIES = ("triton", "cute", LIBRARY)

# The `arch` of every AMD GPU. Torch's own numbers for them, such as 9.0, would pass for NVIDIA's.
ROCM = 1


@dataclass(frozen=True)
class Device(Stored):
    """A device model. `arch` is the compute capability times ten, 0 for the CPU, or `ROCM`."""

    name: str
    arch: int = 0
    sms: int = 4
    shared_bytes: int = 232_448  # the most that one block may use

    FORMAT_1_FIELDS = "arch sms shared_bytes"

    @property
    def is_gpu(self) -> bool:
        return self.arch > 0

    @property
    def is_hopper(self) -> bool:
        """Whether our kernels' tests have run on this architecture, so that they run untuned."""
        return self.arch == 90

    @property
    def is_left_to_torch(self) -> bool:
        """Whether this is a GPU that none of our kernels runs on: AMD's, or older than Ampere."""
        return self.is_gpu and self.arch < 80


# Interpreted Triton sees a small Hopper, so that persistent loops make several trips.
CPU = Device("cpu")
H100 = Device("NVIDIA H100 80GB HBM3", 90, 132)


@dataclass(frozen=True)
class Target(Stored):
    """A device and its families' versions: `{"triton": {"triton": "3.6.0", "revision": "1"}}`."""

    device: Device
    families: dict[str, dict[str, str]]

    @cached_property
    def key(self) -> str:
        return content_key(self)

    def __hash__(self) -> int:
        return hash(self.key)

    def family_key(self, family: str) -> str:
        """A key that two targets share exactly when this family's results hold on both."""
        return content_key((self.device, family, self.families.get(family)))

    def mismatch(self, tuned_on: "Target", family: str) -> str | None:
        """Why a result of `family` from `tuned_on` does not hold here, or `None` if it does."""
        here, there = self.device, tuned_on.device
        if here != there:
            names = (there.name, here.name) if here.name != there.name else (there, here)
            return "tuned on {}, but this is {}".format(*names)
        if family not in self.families:
            return f"the {family} family is not available here"
        ours, theirs = self.families[family], tuned_on.families.get(family, {})
        changed = [name for name in sorted(ours) if ours[name] != theirs.get(name)]
        if "revision" in changed:
            return f"the {family} family changed with the version of gemmtune"
        changes = [
            f"{name} was {theirs.get(name, 'unset')} and is {ours.get(name, 'unset')}"
            for name in changed or sorted(theirs.keys() - ours.keys())
        ]
        return f"the {family} family changed: {', '.join(changes)}" if changes else None
