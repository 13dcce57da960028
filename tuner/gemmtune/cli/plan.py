"""`gemmtune plan` and `gemmtune sizes`, and the options of every command that takes a source."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmtune.cli.output import JsonOption, print_json, print_line, print_table
from gemmtune.cli.sources import KernelsOption, is_program, read_source, read_with_kernels
from gemmtune.core.errors import InputError
from gemmtune.core.keys import canonical_json
from gemmtune.core.problem import Task
from gemmtune.workloads.fields import choice, listed
from gemmtune.workloads.options import PlanOptions

if TYPE_CHECKING:
    from gemmtune.workloads.sizes import Solution

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A built-in model, a config.json or its folder, a problem file (JSON, YAML, TOML), "
        "a recorded list of sites, or a torch.export program (.pt2).",
    ),
]
TokensOption = Annotated[
    str | None,
    typer.Option(
        "--tokens", metavar="N,N", help="A model's tokens per step on one rank. Default: 16,4096."
    ),
]
TpOption = Annotated[int, typer.Option("--tp", metavar="N", help="Tensor-parallel ranks.")]
EpOption = Annotated[int, typer.Option("--ep", metavar="N", help="Expert-parallel ranks.")]
BackwardOption = Annotated[
    bool, typer.Option("--backward", help="Add each GEMM's input and weight gradients.")
]
DtypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype", metavar="DTYPE", help="bfloat16, float16 or float32. Default: the source's own."
    ),
]
LoadOption = Annotated[
    Path | None,
    typer.Option("--load", metavar="FILE", help="Recorded tokens per expert, as JSON or CSV."),
]
ProjectionsOption = Annotated[
    str | None,
    typer.Option(
        "--projections",
        metavar="HOW",
        help="Q, K and V, and a dense gate and up: fused, separate or both. Default: the model's.",
    ),
]
EngineOption = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="vllm or sglang: only what its plugin runs, by default at its own batch sizes.",
    ),
]
SharedExpertsOption = Annotated[
    str | None,
    typer.Option(
        "--shared-experts",
        metavar="HOW",
        help="With --engine: fused among the routed ones, or separate. Default: the engine's.",
    ),
]


def plan_options(
    tokens: str | None = None,
    tp: int = 1,
    ep: int = 1,
    backward: bool = False,
    dtype: str | None = None,
    load: Path | None = None,
    projections: str | None = None,
) -> PlanOptions:
    """Check the values of the planning options, and read the load file."""
    from gemmtune.workloads.load_files import read_load_file

    fields: dict[str, Any] = {
        "tokens": () if tokens is None else listed(tokens, "--tokens") or [tokens],
        "dtype": dtype,
        "loads": () if load is None else read_load_file(load),
        "projections": projections,
    }
    return PlanOptions(tp=tp, ep=ep, backward=backward, **fields)


def read_for_engine(
    source: str, options: PlanOptions, engine: str | None, shared_experts: str | None
) -> tuple[Any, PlanOptions]:
    """`read_with_kernels`. With an engine, a model becomes the problems that its plugin runs."""
    if engine is None:
        if shared_experts is not None:
            raise InputError("--shared-experts is about a server: give --engine too")
        return read_with_kernels(source, options)
    from gemmtune.integrations.serving.planning import served_tasks
    from gemmtune.workloads.engines import CAPTURE_SIZES

    name, is_fused = choice(engine, "--engine", {it: it for it in CAPTURE_SIZES}), None
    if shared_experts is not None:
        is_fused = choice(shared_experts, "--shared-experts", {"fused": True, "separate": False})
    tasks = served_tasks(read_source(source), options, name, is_fused)
    return [problem_entry(task) for task in tasks], PlanOptions()


def plan(
    source: SourceArgument,
    tokens: TokensOption = None,
    tp: TpOption = 1,
    ep: EpOption = 1,
    backward: BackwardOption = False,
    dtype: DtypeOption = None,
    load: LoadOption = None,
    projections: ProjectionsOption = None,
    engine: EngineOption = None,
    shared_experts: SharedExpertsOption = None,
    kernels: KernelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the problems that `tune` would tune."""
    from gemmtune.workloads import sources

    options = plan_options(tokens, tp, ep, backward, dtype, load, projections)
    tasks = sources.plan(*read_for_engine(source, options, engine, shared_experts))
    if as_json:
        print_json([problem_entry(task) for task in tasks])
        return
    rows = [(task.label, *_cells(task)) for task in tasks]
    columns = ("problem", "op", "dtype", "m", "n", "k", "groups", "layout", "empty", "max/mean")
    print_table(columns, rows)


def sizes(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A problem file (JSON, YAML or TOML).")
    ],
    as_json: JsonOption = False,
) -> None:
    """Solve a problem's sizes, and say where each value came from."""
    from gemmtune.workloads import sources

    if is_program(file):
        raise InputError(f"{file} is a program, not a problem file: gemmtune plan lists its sizes")
    solved = sources.solve(sources.read_source(file))
    if as_json:
        entries = [_solved_entry(name, solution) for name, solution in solved]
        print_json(entries[0] if len(entries) == 1 else entries)
        return
    for index, (name, solution) in enumerate(solved):
        rows = [(axis, solution.sizes[axis], solution.size_reasons[axis]) for axis in "mnk"]
        rows += [(s, value, solution.symbol_reasons[s]) for s, value in solution.symbols.items()]
        if index:
            print_line()
        print_table(("name", "value", "from"), rows, name if len(solved) > 1 else None)


def _solved_entry(name: str, solution: Solution) -> dict[str, Any]:
    return {
        "name": name,
        **{axis: solution.sizes[axis] for axis in "mnk"},
        "symbols": solution.symbols,
        "size_reasons": solution.size_reasons,
        "symbol_reasons": solution.symbol_reasons,
    }


def problem_entry(task: Task) -> dict[str, Any]:
    """A task as `plan --json` prints it."""
    from gemmtune.workloads.problem_files import operand_keys

    site = task.problem.site
    if site.call:
        rows = task.loads[0].rows
        return {
            "name": task.label,
            "op": "kernel",
            "kernel": site.call.kernel,
            "rows": rows,
            "shapes": {tensor.name: tensor.layout(rows)[0] for tensor in site.call.tensors},
            "bucket": task.problem.bucket,
            "key": task.problem.key,
        }
    m, n, k = site.sizes(task.loads[0].rows)
    entry = {
        "name": task.label,
        "op": site.op,
        "form": site.form,
        "dtype": site.dtype,
        "m": m,
        "n": n,
        "k": k,
        "groups": site.groups,
        "a_major": site.a_major,
        "b_major": site.b_major,
        "bucket": task.problem.bucket,
        "key": task.problem.key,
        "load": [list(load.sizes) for load in task.loads] if site.ragged else None,
        "epilogue": json.loads(canonical_json(site.epilogue)),
        "gather": site.top_k or None,
    }
    return entry | operand_keys(site, task.loads[0].rows)


def _cells(task: Task) -> tuple[object, ...]:
    """A task's cells in the table of `plan`, after its label."""
    site = task.problem.site
    if site.call:
        return "kernel", site.call.tensors[0].dtype, task.loads[0].rows, *[None] * 6
    empty = skew = None
    if site.ragged:
        empty = max(load.sizes.count(0) for load in task.loads)
        skew = f"{max(max(x.sizes) * site.groups / x.live_rows for x in task.loads):.1f}"
    m, n, k = site.sizes(task.loads[0].rows)
    scalings = [it.describe() if it else "-" for it in (site.a_scaling, site.b_scaling)]
    dtype = f"{site.dtype} ({', '.join(scalings)})" if site.scaled else site.dtype
    return site.op, dtype, m, n, k, site.groups, site.a_major + site.b_major, empty, skew
