"""What to validate. Making a spec checks all that can be checked without a device."""

import re
from dataclasses import dataclass
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.validate.backend import BACKENDS
from gemmtune.validate.cp.documents import checked_lengths
from gemmtune.workloads.fields import choice, shown, whole
from gemmtune.workloads.models import Model

MAX_WORLD = 64
MAX_TOKENS = 1 << 18
MAX_STEPS = 1000
MAX_TIMEOUT_S = 86400.0

BALANCERS = ("per-document", "none", "head-tail", "torch-per-document", "round-robin")
REGIONS = ("both", "traced", "op")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Where a workload runs. No `backend` means the device's default."""

    world: int = 2
    device: str = "auto"
    backend: str | None = None
    timeout_s: float = 900.0

    def __post_init__(self) -> None:
        self._set("world", whole(self.world, "world", most=MAX_WORLD))
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", str(self.device)):
            raise InputError(f"device is {shown(self.device)}: use auto, cpu, cuda or cuda:N")
        if self.backend is not None:
            self._choose("backend", BACKENDS)
        if not isinstance(self.timeout_s, int | float) or not 0 < self.timeout_s <= MAX_TIMEOUT_S:
            raise InputError(
                f"timeout is {shown(self.timeout_s)}: give more than 0 and at most "
                f"{MAX_TIMEOUT_S:g} seconds"
            )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _choose(self, name: str, choices: tuple[str, ...]) -> None:
        spellings = {word.replace("-", "_"): word for word in choices}
        self._set(name, choice(getattr(self, name), name, spellings))


@dataclass(frozen=True, kw_only=True)
class CpSpec(Spec):
    """One sequence of packed documents. No `docs` means a mix of lengths that suits the device."""

    docs: tuple[int, ...] | None = None
    balancer: str = "per-document"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("balancer", BALANCERS)
        if self.docs is not None:
            self._set("docs", checked_lengths(self.docs, self.world, MAX_TOKENS))


@dataclass(frozen=True, kw_only=True)
class MoeSpec(Spec):
    """One layer of a model, with `tokens` on each rank. What is left out suits the device.

    Dynamo takes the `local_map` region `traced` through, as a higher-order `op`, or `both` ways.
    """

    model: Model | None = None
    tokens: int | None = None
    steps: int = 5
    local_map: str = "both"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("local_map", REGIONS)
        self._set("steps", whole(self.steps, "steps", most=MAX_STEPS))
        if self.tokens is not None:
            self._set("tokens", whole(self.tokens, "tokens", most=MAX_TOKENS))
        if self.model is not None:
            check_model(self.model, self.world)


def check_model(model: Model, world: int) -> None:
    if not model.experts:
        raise InputError(f"{model.name} has no experts: give a mixture-of-experts model")
    for name in ("hidden", "intermediate", "experts"):
        whole(getattr(model, name), f"{model.name}'s {name}")
    whole(model.top_k, f"{model.name}'s top_k", most=model.experts)
    whole(model.shared_intermediate, f"{model.name}'s shared_intermediate", least=0)
    if model.experts % world:
        raise InputError(
            f"{model.name}'s {model.experts} experts do not divide over {world} ranks: set the "
            f"world size to a divisor of {model.experts}"
        )
