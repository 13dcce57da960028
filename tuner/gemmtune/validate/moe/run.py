"""What each rank of `validate moe` does: it trains the layer beside the reference."""

import contextlib
import re
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from gemmtune.core.errors import first_line
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.layout import DTYPES
from gemmtune.torch_compat.distributed import flat_pointwise_grids, local_map_as_op
from gemmtune.validate.compare import TOLERANCE, Deviation, merged, off_by, row_errors
from gemmtune.validate.compiled import CompiledFunction
from gemmtune.validate.moe import fp8
from gemmtune.validate.moe.audit import Audit, KernelUse
from gemmtune.validate.moe.graph import GraphFacts, read_graph
from gemmtune.validate.moe.layer import REPLICATED, SHARDED, make_layer, placement_of
from gemmtune.validate.moe.reference import Reference, ReferenceStep
from gemmtune.validate.moe.routing import bias_for, routing_of
from gemmtune.validate.ranks.rank import Rank
from gemmtune.workloads.models import Model

STEP_SIZE = 0.2  # about how far a step moves a weight that all tokens use, over that weight's size
NEAR_TIE = 0.02  # rounding may swap experts whose scores are this close


@dataclass(frozen=True)
class RankJob:
    """What each rank is asked to run. `regions` holds `traced`, `op` or both."""

    model: Model
    tokens: int
    steps: int
    backend: str
    regions: tuple[str, ...]
    scaling: Scaling | None = None


@dataclass(frozen=True)
class Step:
    """One rank's findings in a step. `rows` is by local expert, and `graphs` counts compiles."""

    name: str
    rows: tuple[int, ...]
    graphs: int
    routing: str | None
    outputs: Deviation
    gradients: Deviation

    def locate(self, fault: str | None) -> str | None:
        return fault and f"{self.name}: {fault}"


@dataclass(frozen=True)
class Training:
    """The findings of a training run. `violation` is what a broken size check raised, if any."""

    steps: tuple[Step, ...]
    graph: GraphFacts
    violation: str | None


@dataclass(frozen=True)
class RankResult:
    """One rank's findings."""

    trainings: dict[str, Training]  # by region
    kernels: tuple[KernelUse, ...]
    lookup_fault: str | None


def run(rank: Rank, job: RankJob) -> RankResult:
    """Train the layer in each kind of region that this torch has, with every launch audited."""
    audit, trainings = Audit(), {}
    with audit.watching(), flat_pointwise_grids():
        for region in job.regions:
            context = local_map_as_op() if region == "op" else contextlib.nullcontext()
            if context is not None:
                torch.compiler.reset()
                with context:
                    trainings[region] = _Trainer(rank, job, region).train()
    return RankResult(trainings, audit.uses(), audit.lookup_fault)


class _Trainer:
    """Trains the compiled layer and the reference side by side, on one rank."""

    def __init__(self, rank: Rank, job: RankJob, region: str) -> None:
        rank.stage("making the weights")
        self._rank, self._job, self._region = rank, job, region
        in_fp8 = job.scaling and not job.scaling.packed
        self._tolerance = fp8.TOLERANCE if in_fp8 else TOLERANCE[DTYPES[job.model.dtype]]
        self._mine = slice(rank.index * job.tokens, (rank.index + 1) * job.tokens)
        local = job.model.experts // rank.world
        self._experts = range(rank.index * local, (rank.index + 1) * local)
        learning_rate = STEP_SIZE / (job.model.hidden * job.tokens * rank.world) ** 0.5
        self._reference = Reference(job.model, job.scaling, rank.device, learning_rate)
        self._weights = {
            name: self._placed(weight, placement_of(name))
            for name, weight in self._reference.weights.items()
        }
        self._trained = {
            name: weight.requires_grad_()
            for name, weight in self._weights.items()
            if name not in self._reference.frozen
        }
        self._optimizer = torch.optim.SGD(self._trained.values(), learning_rate, foreach=False)
        layer = make_layer(job.model, job.scaling, rank.mesh, list(self._weights), region == "op")
        self._layer = CompiledFunction(layer, job.backend)

    def train(self) -> Training:
        steps = tuple(self._step(index) for index in range(self._job.steps))
        return Training(steps, read_graph(self._layer.graphs[0]), self._violate())

    def _placed(self, whole: Tensor, placement: tuple[Placement, ...]) -> DTensor:
        """Make a DTensor of a tensor that every rank holds whole."""
        rank = self._rank
        local = whole.chunk(rank.world)[rank.index] if placement == SHARDED else whole
        return DTensor.from_local(local.clone(), rank.mesh, placement)

    def _batch(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Make all ranks' tokens, their output gradients and the routing bias."""
        model, rank = self._job.model, self._rank
        generator = torch.Generator(rank.device).manual_seed(1 + step)
        shape = (2, rank.world * self._job.tokens, model.hidden)
        x, dy = torch.randn(
            shape, generator=generator, dtype=DTYPES[model.dtype], device=rank.device
        )
        return x, dy, bias_for(step, model, rank.world).to(rank.device)

    def _forward(self, x: Tensor, bias: Tensor, capacity: int) -> tuple[DTensor, DTensor, DTensor]:
        """Run the layer, and return its input leaf, its output and the chosen experts."""
        leaf = self._placed(x, SHARDED)
        leaf.requires_grad_()
        limits = self._placed(torch.full((self._rank.world,), capacity, device=x.device), SHARDED)
        router, *others = self._weights.values()
        y, ids = self._layer(leaf, router, self._placed(bias, REPLICATED), limits, *others)
        return leaf, y, ids

    def _step(self, index: int) -> Step:
        """Take one training step, and compare it with the reference's."""
        rank, model = self._rank, self._job.model
        name = f"step {index + 1} ({routing_of(index)}, local_map {self._region})"
        x, dy, bias = self._batch(index)
        doing = "running" if index else "compiling and running"
        rank.stage(f"{doing} the forward pass of {name}")
        leaf, y, my_ids = self._forward(x, bias, len(x) * model.top_k)
        rank.stage(f"{doing} the backward pass of {name}")
        y.backward(self._placed(dy, SHARDED))
        gradients = {"x": _local_gradient(leaf)}
        gradients |= {key: _local_gradient(weight) for key, weight in self._trained.items()}

        rank.stage(f"checking {name}")
        ids = self._gathered(my_ids)
        deviations = []

        def compare(weight: str, expert: int | None, expected: Tensor) -> None:
            what, got = f"{weight}'s gradient", gradients[weight]
            if expert is not None:
                if expert not in self._experts:
                    return
                what, got = f"expert {expert}'s {weight} gradient", got[self._experts.index(expert)]
            deviations.append(self._compare(what, got, expected))

        expected = self._reference.step(x, dy, ids, self._mine, compare)
        compare("x", None, expected.dx)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Step(
            f"rank {rank.index}, {name}",
            self._rows(ids),
            len(self._layer.graphs),
            _misrouted(ids[self._mine], expected.scores + bias),
            self._compare_outputs(y.to_local().detach(), expected, ids[self._mine]),
            merged(deviations),
        )

    def _gathered(self, ids: DTensor) -> Tensor:
        return torch.cat(self._rank.gather(ids.to_local().cpu())).to(self._rank.device)

    def _rows(self, ids: Tensor) -> tuple[int, ...]:
        counts = torch.bincount(ids.flatten(), minlength=self._experts.stop)
        return tuple(counts[self._experts.start : self._experts.stop].tolist())

    def _compare(self, what: str, got: Tensor, expected: Tensor) -> Deviation:
        errors = row_errors(got, expected)
        error = float(errors.max())
        if error <= self._tolerance:
            return Deviation(error)
        return Deviation(error, f"{what} {off_by(error)} in row {int(errors.argmax())}")

    def _compare_outputs(self, y: Tensor, expected: ReferenceStep, ids: Tensor) -> Deviation:
        """Compare the outputs. If the worst token lacks an expert's share, report it as dropped."""
        deviation = self._compare("the output", y, expected.y)
        if deviation.fault is None:
            return deviation
        token = int(row_errors(y, expected.y).argmax())
        parts = expected.parts[token]
        without = expected.y[token] - torch.cat([parts, parts.sum(0, keepdim=True)])
        errors = row_errors(y[token].expand_as(without), without)
        if errors.min() > self._tolerance:
            return deviation
        lost = [*(f"expert {expert}" for expert in ids[token].tolist()), "any routed expert"]
        fault = f"token {token} was dropped: it has nothing from {lost[int(errors.argmin())]}"
        return Deviation(deviation.error, fault)

    def _violate(self) -> str | None:
        """Break the layer's size check, and return the error that it raises, if it raises one.

        Every rank gets one row too many, so that none is left waiting in a collective.
        """
        self._rank.stage(f"breaking a size check (local_map {self._region})")
        x, _, bias = self._batch(0)
        ids = self._forward(x, bias, len(x) * self._job.model.top_k)[2]
        rows = sum(self._rows(self._gathered(ids)))
        try:
            self._forward(x, bias, rows - 1)
        except RuntimeError as error:
            if not re.search(r"\bu\d+\b", str(error)):
                raise
            return first_line(error)
        return None


def _local_gradient(leaf: Tensor) -> Tensor:
    """This rank's part of a leaf's gradient, summed over ranks where the leaf is replicated."""
    assert isinstance(leaf, DTensor)
    assert isinstance(leaf.grad, DTensor)
    leaf.grad = gradient = leaf.grad.redistribute(placements=leaf.placements)
    return gradient.to_local()


def _misrouted(ids: Tensor, scores: Tensor) -> str | None:
    """Describe a token that did not go to its best experts, if there is one.

    The reference follows the layer's choice of experts, so it would not notice.
    """
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids, True)
    passed_over = scores.masked_fill(chosen, -torch.inf).amax(1)
    wrong = scores.gather(1, ids).amin(1) < passed_over - NEAR_TIE
    wrong |= chosen.sum(1) != ids.shape[1]
    if not wrong.any():
        return None
    token = int(wrong.int().argmax())
    return f"token {token} went to experts {ids[token].tolist()}, which are not its best"
