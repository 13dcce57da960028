"""The `gemmtune` command. Each command imports what is heavy only when it runs."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from gemmtune.cli import (
    bench,
    block,
    demo,
    explain,
    manage,
    overhead,
    plan,
    precompile,
    report,
    search,
    serve,
    snapshot,
    status,
    tune,
    validate,
)
from gemmtune.cli.output import print_note
from gemmtune.core.errors import GemmtuneError

INTERRUPTED = 130

# Typer exports it under no name, and its module depends on whether Typer bundles Click.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _root() -> None:
    """Tune GEMM and mixture-of-experts kernels on the sizes that a job really runs."""


app.command()(demo.demo)
app.command()(plan.plan)
app.command()(plan.sizes)
app.command()(bench.bench)
app.command()(overhead.overhead)
app.command()(tune.tune)
app.command()(precompile.precompile)
app.command()(serve.serve)
app.command()(status.status)
app.command()(explain.explain)
app.command()(report.report)
app.command()(report.dashboards)
app.command()(manage.cancel)
app.command()(block.block)
app.command()(manage.copy_db)
app.add_typer(search.app, name="search")
app.add_typer(snapshot.app, name="snapshot")
app.add_typer(validate.app, name="validate")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. Exits 2 on bad input, with one line that says why, and 1 if work failed."""
    sys.exit(_run(list(sys.argv[1:] if arguments is None else arguments)))


def _run(arguments: list[str]) -> int:
    try:
        code = app(arguments or ["--help"], prog_name="gemmtune", standalone_mode=False)
        sys.stdout.flush()
    except GemmtuneError as error:
        print_note(f"gemmtune: {error}")
        return 2
    except _UsageError as error:
        print_note(f"gemmtune: {error.format_message()} (see --help)")
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return code if isinstance(code, int) else 0
