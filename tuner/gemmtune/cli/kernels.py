"""`--kernels`: the modules whose kernels a command may import."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmtune.cli.sources import read_source

if TYPE_CHECKING:
    from gemmtune.workloads.options import PlanOptions


def read_with_kernels(source: str, options: PlanOptions) -> tuple[Any, PlanOptions]:
    """A source as data that a daemon can plan, and the options that still apply to it."""
    from gemmtune.workloads import user_problems
    from gemmtune.workloads.files import naming
    from gemmtune.workloads.sources import PlanOptions

    document = read_source(source, options.backward)
    if not user_problems.names_kernels(document):
        return document, options
    with naming(source):
        return user_problems.as_sites(document, options), PlanOptions()


def _name(modules: list[str] | None) -> list[str] | None:
    """In the environment, which every worker inherits."""
    if modules:
        os.environ["GEMMTUNE_KERNELS"] = ",".join(modules)
    return modules


KernelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--kernels",
        metavar="MODULE",
        callback=_name,
        help="A module or a .py file with gemmtune.autotune kernels. Repeatable.",
    ),
]
