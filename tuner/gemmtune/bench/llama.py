"""The `llama` suite: a compiled training step of a dense model, under our backend and Inductor."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmtune.bench.case import Case, Kind, Race, describe_choice
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Problem, Site, Task, distinct_tasks
from gemmtune.runtime import winners

# Llama-3-8B's widths, with few layers and a small head.
CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 32_000,
}
BATCH = (4, 2048)
MOST_ERROR = 1.1  # of any gradient, as a multiple of eager torch's, both against fp32
LOSS_ERROR = 1e-3

Step = Callable[[], list[Tensor]]


@dataclass
class LlamaCase(Case):
    """The loss of transformers' model on one batch, and the gradients of all its weights."""

    name: str
    config: dict[str, int]
    batch: tuple[int, int]
    suite: str = "llama"
    kind: Kind = "backward"
    is_sustained = True

    def tasks(self) -> list[Task]:
        return self._tasks

    @functools.cached_property
    def _tasks(self) -> list[Task]:
        """The problems that one step meets. Only a compile can tell which epilogues they have."""
        tasks = []

        def note(launch_for: winners.LaunchFor, site: Site, rows: int, *others: Any) -> Any:
            tasks.append(Task(Problem.at(site, rows), (Load(rows),), site.describe(rows)))
            return launch_for(site, rows, *others)

        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with winners.launch_hook(note):
            step_of(*self.build(device), "gemmtune")()
        winners.clear()  # so that the timed steps look their winners up after the tuning
        return distinct_tasks(tasks)

    def work(self) -> tuple[int, int]:
        """The work of the linear layers alone."""
        c, hidden = self.config, self.config["hidden_size"]
        keys = hidden * c["num_key_value_heads"] // c["num_attention_heads"]
        layer = 2 * hidden + 2 * keys + 3 * c["intermediate_size"]
        weights = hidden * (layer * c["num_hidden_layers"] + c["vocab_size"])
        return 6 * weights * self.batch[0] * self.batch[1], 6 * weights

    def build(self, device: torch.device) -> tuple[torch.nn.Module, Tensor]:
        """The model and its batch."""
        try:
            from transformers import AutoModelForCausalLM, LlamaConfig
        except ImportError:
            raise InputError(
                "the llama suite needs transformers: install the `bench` extra"
            ) from None
        torch.manual_seed(0)
        with device:
            config = LlamaConfig(**self.config)  # type: ignore[arg-type]
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            return model, torch.randint(config.vocab_size, self.batch)

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        model, ids = self.build(device)
        steps = {"gemmtune": step_of(model, ids, "gemmtune")}
        if "compiled" in peers:
            steps["compiled"] = step_of(model, ids, "inductor")
        exact = step_of(copy.deepcopy(model).float(), ids)()
        eager = _errors(step_of(model, ids)(), exact)
        names = ["the loss", *(f"the gradient of {name}" for name, _ in model.named_parameters())]
        limits = [LOSS_ERROR, *(MOST_ERROR * error for error in eager[1:])]

        def fault(_: str, result: Sequence[Tensor]) -> str | None:
            for name, error, limit in zip(names, _errors(result, exact), limits, strict=True):
                if not error <= limit:
                    return f"{name} has a relative error of {error:.2g}, and may have {limit:.2g}"
            return None

        return Race(
            steps,
            fault,
            lambda: describe_choice(self.tasks(), device),
            error=lambda _, result: max(_errors(result, exact)),
            peak_bytes=(lambda name: _peak_bytes(steps[name])) if device.type == "cuda" else None,
        )


def step_of(model: torch.nn.Module, ids: Tensor, backend: str | None = None) -> Step:
    """A function that gives the loss and the gradients, eagerly or compiled with a backend."""
    from gemmtune.compile.backend import backend as ours

    forward: Any = model
    if backend:
        forward = torch.compile(model, backend=ours if backend == "gemmtune" else backend)

    def step() -> list[Tensor]:
        loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    return step


def _errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    pairs = zip(found, exact, strict=True)
    return [float((ours - right).norm() / right.norm()) for ours, right in pairs]


def _peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def cases() -> list[Case]:
    return [LlamaCase(f"llama-3-8b/{BATCH[0] * BATCH[1]}", CONFIG, BATCH)]
