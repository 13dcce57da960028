"""The specs of the validation workloads. Making one checks all that needs no device."""

import re
from dataclasses import dataclass
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.core.scaling import Scaling
from gemmtune.validate.cp.documents import checked_lengths
from gemmtune.workloads.fields import choice, shown, whole
from gemmtune.workloads.models import Model
from gemmtune.workloads.quantisation import read_scaling

MAX_WORLD = 64
MAX_TOKENS = 1 << 18
MAX_STEPS = 1000
MAX_TIMEOUT_S = 86400.0

BACKENDS = ("gemmtune", "inductor", "aot_eager")
BALANCERS = ("per-document", "none", "head-tail", "torch-per-document", "round-robin")
REGIONS = ("both", "traced", "op")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The fields that all specs share: where a workload runs, and for how long."""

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
        """Replace a field by the choice that it spells, or raise `InputError`."""
        spellings = {word.replace("-", "_"): word for word in choices}
        self._set(name, choice(getattr(self, name), name, spellings))


@dataclass(frozen=True, kw_only=True)
class CpSpec(Spec):
    """What `validate_cp` runs: attention over one sequence of packed documents.

    Args:
        docs: The documents' lengths. By default, a mix that suits the device.
        balancer: How tokens are dealt to ranks: `per-document`, `none`, `head-tail`,
            `torch-per-document` or `round-robin`.
        world: The number of ranks, at most 64.
        device: `auto`, `cpu`, `cuda`, or `cuda:N` to put every rank on one GPU.
        backend: `gemmtune`, `inductor` or `aot_eager`. By default, the first on a GPU and the
            last on a CPU.
        timeout_s: How long the ranks may take.

    Raises:
        InputError: If a value is out of range, or the tokens do not divide over the ranks.

    Example:
        >>> from gemmtune.validate import CpSpec
        >>> spec = CpSpec(docs=[4, 12], world=2)
        >>> spec.docs, spec.balancer
        ((4, 12), 'per-document')
    """

    docs: tuple[int, ...] | None = None
    balancer: str = "per-document"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("balancer", BALANCERS)
        if self.docs is not None:
            self._set("docs", checked_lengths(self.docs, self.world, MAX_TOKENS))


@dataclass(frozen=True, kw_only=True)
class MoeSpec(Spec):
    """What `validate_moe` runs: training steps of one expert-parallel layer.

    Args:
        model: The layer's sizes. By default, DeepSeek-V2-Lite's on a GPU and small ones on a CPU.
        tokens: The tokens on each rank. By default, 4096 on a GPU and 32 on a CPU.
        steps: The number of training steps. It takes 5 to cover every kind of routing.
        local_map: Whether Dynamo sees the `local_map` region `traced` through, as a higher-order
            `op`, or `both` ways in turn.
        scaling: Puts the routed experts' weights in FP8, frozen, with a scale for each such block:
            `128x128`, `channel` or `tensor`, as in a problem file. `mxfp4` puts them in that.
        world, device, backend, timeout_s: As for `CpSpec`.

    Raises:
        InputError: If a value is out of range, or the model's experts do not divide over the ranks.

    Example:
        >>> from gemmtune.validate import MoeSpec
        >>> spec = MoeSpec(world=4, tokens=1024)
        >>> spec.steps, spec.local_map
        (5, 'both')
    """

    model: Model | None = None
    tokens: int | None = None
    steps: int = 5
    local_map: str = "both"
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("local_map", REGIONS)
        self._set("steps", whole(self.steps, "steps", most=MAX_STEPS))
        if self.tokens is not None:
            self._set("tokens", whole(self.tokens, "tokens", most=MAX_TOKENS))
        if self.scaling is not None and not isinstance(self.scaling, Scaling):
            self._set("scaling", read_scaling(self.scaling, "scaling"))
        if self.model is not None:
            check_model(self.model, self.world)


def default_backend(on_gpu: bool) -> str:
    """gemmtune on a GPU, and `aot_eager` on a CPU, where Inductor needs minutes to compile."""
    return "gemmtune" if on_gpu else "aot_eager"


def check_model(model: Model, world: int) -> None:
    """Raise `InputError` unless the model has experts, and they divide over `world` ranks."""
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
