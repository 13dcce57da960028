"""Every command builds its options and prints its help, on whichever Typer is installed."""

import pytest
import typer

from gemmtune import __version__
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


def test_the_maintainers_commands_are_listed_apart(gemmtune):
    listing = gemmtune("--help").out.partition("Commands:\n")[2]
    users, maintainers = (
        {line.split()[0] for line in part.strip().splitlines()}
        for part in listing.split("Commands for gemmtune's maintainers:")
    )
    assert maintainers == {"bench", "overhead", "search"}
    assert users == typer.main.get_command(app).commands.keys() - maintainers


def test_version(gemmtune):
    assert gemmtune("--version") == (0, f"gemmtune {__version__}\n", "")
