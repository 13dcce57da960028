"""What a worker process does to launch one winner inside a compiled graph, and check its result.

The winner is pinned, so it is looked up and loaded as in a job. The result must lie within the
bounds that the search holds every candidate to.
"""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from gemmtune.core import snapshot
from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.keys import canonical_json
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.layout import DTYPES, layout_of
from gemmtune.runtime import custom_ops, reporting, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.runtime.factors import factors_of
from gemmtune.runtime.launch import checked_call
from gemmtune.runtime.scaled import joined
from gemmtune.runtime.sites import site_of
from gemmtune.search.verify.check import Expected
from gemmtune.search.worker_process import CallError
from gemmtune.validate.compiled import CompiledFunction
from gemmtune.workloads.inputs import make_operands

# The site and operands of the launch in progress, by the site's key: an op can take neither.
_calls: dict[str, tuple[Site, Any]] = {}


@dataclass(frozen=True)
class Case:
    """A site's loads, and what is pinned. `candidate` must be what runs, unless it is `None`."""

    site: Site
    loads: tuple[Load, ...]
    pinned: snapshot.Snapshot
    candidate: Candidate | None
    device: str
    backend: str


def run(state: object, case: Case) -> None:
    """Pin the case's winners, and check its site on each load.

    Raises `CallError`: `wrong` for a wrong result, and `pruned` if the candidate cannot run.
    """
    device = torch.device(case.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with tempfile.TemporaryDirectory(prefix="gemmtune-site-") as folder, reporting.muted():
        snapshot.write(case.pinned, path := Path(folder, "pin"))
        os.environ["GEMMTUNE_SNAPSHOT"] = str(path)
        winners.clear()
        for load in case.loads:
            torch.compiler.reset()
            try:
                fault = (_user_fault if case.site.call else _gemm_fault)(case, load, device)
            except GemmtuneError as error:
                raise CallError("pruned", first_line(error), fatal=False) from None
            if fault:
                raise CallError("wrong", f"at {load.rows} rows, {fault}")
    torch.cuda.empty_cache()  # does nothing where CUDA has not started


def _gemm_fault(case: Case, load: Load, device: torch.device) -> str | None:
    """Run a GEMM's site in a compiled graph, and say what is wrong with its result, if anything."""
    site = case.site
    winners.launch_for(site, load.rows, device, None)  # only loading shows what is passed over
    chosen, is_winner = winners.choice_for(site, load.rows, device)
    if case.candidate and (chosen != case.candidate or not is_winner):
        raise GemmtuneError("it is outside its kernel's space, or does not load")
    expected = Expected(site, make_operands(site, load, device), load)
    text = canonical_json(site.epilogue) if site.epilogue else ""
    if _op_reaches(site, text, expected.operands, load.rows):
        asked = set()

        def note(launch_for: winners.LaunchFor, site: Site, rows: int, *others: Any) -> Launch:
            asked.add((site, rows))
            return launch_for(site, rows, *others)

        with winners.launch_hook(note):
            fault = expected.check(_through_op(text, case.backend))
        # The compiler may have copied an operand into another layout, which is another site.
        if (site, load.rows) in asked:
            return fault
    return expected.check(_through_winners(site, load.rows, case.backend))


def _op_reaches(site: Site, text: str, operands: Operands, rows: int) -> bool:
    """Whether `mm` or `grouped_mm` of these operands is this site. Neither gathers its rows."""
    if site.b_pair:  # the public ops take no pair
        return False
    (a, b), offs, captures = factors_of(operands), operands.offs, operands.captures
    try:
        form, groups = checked_call(a, b, offs, text, captures)
        return site_of(form, groups, a, b, text, captures) == (site, rows)
    except GemmtuneError:
        return False


def _through_op(text: str, backend: str) -> Launch:
    """A launch that compiles a graph around the op that a job's graph has for this epilogue."""

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        scalars = list(operands.scalars)

        def graph(operands: Operands) -> list[Tensor]:
            a, b = joined(operands.a, operands.a_scale), joined(operands.b, operands.b_scale)
            offs, captures = operands.offs, operands.captures
            return custom_ops.dispatch(a, b, offs, text, captures, scalars, None, False)

        return list(CompiledFunction(graph, backend)(operands))

    return launch


def _through_winners(site: Site, rows: int, backend: str) -> Launch:
    """A launch that compiles a graph around the site's winner, for a site that no op reaches."""
    key = site.key

    def graph(tensors: list[Tensor]) -> list[Tensor]:
        return list(_launch(key, rows, tensors))

    def launch(operands: Any, allocate: Allocate) -> list[Tensor]:
        leaves: list[Any] = []
        map_aggregate(operands, leaves.append)
        _calls[key] = site, operands
        try:
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            return list(CompiledFunction(graph, backend)(tensors))
        finally:
            del _calls[key]

    return launch


@torch.library.custom_op(
    "gemmtune_validation::launch", mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
def _launch(key: str, rows: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Launch the call in `_calls`, with the graph's tensors in place of its operands' own."""
    (site, original), given = _calls[key], iter(tensors)
    operands = map_aggregate(original, lambda it: next(given) if isinstance(it, Tensor) else it)
    return winners.launch_for(site, rows, operands.a.device, None)(operands, torch.empty_strided)


@_launch.register_fake
def _(key: str, rows: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    (site, _), a = _calls[key], tensors[0]
    place = site.form, site.groups, *site.sizes(rows)[:2]
    return [
        a.new_empty_strided(*layout_of(site.graph, output, *place), dtype=DTYPES[output.dtype])
        for output in site.graph.outputs
    ]


def _user_fault(case: Case, load: Load, device: torch.device) -> str | None:
    """Run a user's kernel in a compiled graph, and say what is wrong with its result, if anything.

    With no reference, it is compared with the config that runs untuned.
    """
    from gemmtune.search.user.verify import UserExpected
    from gemmtune.validate.sites.user import compiled_launch, peer_launch

    expected = UserExpected(case.site, load, device)
    if case.candidate and winners.winner_for(case.site, load.rows, device) != case.candidate:
        raise GemmtuneError("it is not among the kernel's configs")
    blocked = {block.candidate for block in case.pinned.blocks}
    peer = peer_launch(expected, blocked, device_spec(device))
    launch = dataclasses.replace(peer, peer=peer)
    if case.candidate:
        launch = dataclasses.replace(launch, config=expected.definition.config_of(case.candidate))
    return expected.check(compiled_launch(launch, case.backend))
