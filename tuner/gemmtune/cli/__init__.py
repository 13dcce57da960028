"""The `gemmtune` command. Each command imports what is heavy only when it runs."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import gemmtune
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
    run,
    search,
    serve,
    snapshot,
    status,
    tune,
    validate,
)
from gemmtune.cli.output import print_line, print_note
from gemmtune.core.errors import GemmtuneError

INTERRUPTED = 130
MAINTAINER_COMMANDS = ("bench", "overhead", "search")

# Typer exports it under no name, and its module depends on whether Typer bundles Click.
_UsageError: Any = typer.BadParameter.__base__


class _Commands(TyperGroup):
    """Lists the maintainers' commands apart. Typer's own help panels need Rich's markup."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = formatter.width - 6 - max(map(len, self.commands))
        rows = [(name, it.get_short_help_str(width)) for name, it in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl([row for row in rows if row[0] not in MAINTAINER_COMMANDS])
        with formatter.section("Commands for gemmtune's maintainers"):
            formatter.write_dl([row for row in rows if row[0] in MAINTAINER_COMMANDS])


app = typer.Typer(
    cls=_Commands, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print_line(f"gemmtune {gemmtune.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", is_eager=True, callback=_print_version, help="Print the version."
        ),
    ] = False,
) -> None:
    """Tune GEMM and mixture-of-experts kernels on the sizes that a job really runs."""


app.command(context_settings={"allow_interspersed_args": False})(run.run)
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
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    atexit.register(gc.freeze)  # or the exit spends up to a second collecting torch's modules
    sys.exit(_run(list(sys.argv[1:] if arguments is None else arguments)))


def _run(arguments: list[str]) -> int:
    """Run a command, print any error as one line, and return the exit status."""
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
