"""Every command builds its options and prints its help, on whichever Typer is installed."""

import pytest
import typer

from gemmtune.cli import app


def paths_of(command, *path):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from paths_of(inner, *path, name)


@pytest.mark.parametrize("path", list(paths_of(typer.main.get_command(app))), ids=" ".join)
def test_help(gemmtune, path):
    ran = gemmtune(*path, "--help")
    assert (ran.code, ran.err) == (0, "")
    assert ran.out.startswith(" ".join(["Usage: gemmtune", *path]))
