"""`gemmtune block`, which stops a config from ever running on a problem again."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import typer

from gemmtune.cli import formatting
from gemmtune.cli.connection import daemon_url, existing, local_target
from gemmtune.cli.explain import question_of
from gemmtune.cli.output import (
    DbOption,
    DeviceOption,
    JsonOption,
    UrlOption,
    print_json,
    print_line,
)
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Target
from gemmtune.workloads.fields import shown
from gemmtune.workloads.options import PlanOptions

if TYPE_CHECKING:
    from gemmtune.core.snapshot import Block
    from gemmtune.core.wire import Answer
    from gemmtune.daemon.client import Client
    from gemmtune.db.store import Store

_MAX_REASON = 1000


def block(
    winner: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A winner's id, from `explain`.")
    ] = None,
    problem: Annotated[
        str | None,
        typer.Option(
            metavar="KEY|FILE",
            help="Block what a job runs at this problem: a winner, a near bucket's or the default.",
        ),
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="Take the problem's site at this row count instead.")
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Block this config there, as `explain` prints it."),
    ] = None,
    reason: Annotated[str, typer.Option(help="Why, for `explain` to show.")] = "blocked by hand",
    url: UrlOption = None,
    db: DbOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Never let a config run on a problem again: a winner by its id, or whatever runs there."""
    from gemmtune.daemon import blocking
    from gemmtune.daemon.client import Client

    if (winner is None) == (problem is None) or (winner and (rows or config)):
        raise InputError("give either a winner's id, or --problem with its --rows and --config")
    if not 1 <= len(reason) <= _MAX_REASON:
        raise InputError(f"the reason has {len(reason)} characters: give 1 to {_MAX_REASON}")
    if winner is not None and not re.fullmatch("[1-9][0-9]{0,17}", winner):
        raise InputError(f"{shown(winner)} is no winner's id: give a key with --problem")
    address = daemon_url(url, db, device)
    done: blocking.BlockedWinner | blocking.BlockedConfig
    with Client(address) if address else existing(db) as backend:
        if winner is None:
            chosen = _chosen(backend, device, problem or "", rows, config)
            if isinstance(backend, Client):
                done = backend.block_config(chosen, reason)
            else:
                done = blocking.block_config(backend, chosen, reason)
        elif isinstance(backend, Client):
            done = backend.block(int(winner), reason)
        else:
            done = blocking.block_winner(backend, int(winner), reason)
    if as_json:
        print_json(done)
        return
    what = done.winner if isinstance(done, blocking.BlockedWinner) else done
    print_line(f"Blocked {what.candidate.describe()} on {formatting.shape(what.problem)}.")
    if done.snapshots:
        print_line(f"Jobs pinned to these snapshots still run it: {', '.join(done.snapshots)}")


def _chosen(
    backend: Client | Store, device: str, subject: str, rows: int | None, config: str | None
) -> Block:
    """The block that the options describe, on the daemon's target or on this machine's."""
    from gemmtune.core.snapshot import Block
    from gemmtune.core.wire import LookupRequest, Query
    from gemmtune.db.store import Store

    target = local_target(device) if isinstance(backend, Store) else backend.target()
    problem = _problem(backend, target, subject, rows)
    if config is not None:
        return Block(problem, target, _named(problem, target, config))
    request = LookupRequest(target, (Query(problem.site, problem.bucket),), queue=False)
    return Block(problem, target, _running(problem, target, backend.lookup(request).answers[0]))


def _problem(backend: Client | Store, target: Target, subject: str, rows: int | None) -> Problem:
    """The one problem that `--problem` and `--rows` name."""
    from gemmtune.daemon import reports
    from gemmtune.db.store import Store

    question = question_of(subject, PlanOptions())
    found = {task.problem for task in question.tasks}
    if question.key:
        explained = (
            reports.explain(backend, question, target)
            if isinstance(backend, Store)
            else backend.explain(question)
        )
        found = {it.problem for it in explained}
    if rows is not None:
        found = {Problem.at(it.site, rows) for it in found}
    if len(found) != 1:
        raise InputError(
            f"{subject} names {len(found)} problems: give the key of one, which `explain` prints, "
            "or a site's key and --rows"
        )
    return found.pop()


def _running(problem: Problem, target: Target, answer: Answer) -> Candidate:
    """The candidate that a job which starts now would run on the problem."""
    from gemmtune.kernels import registry
    from gemmtune.runtime import selection

    site, device = problem.site, target.device
    if site.call:
        for entry in answer.winners:
            if entry.bucket == problem.bucket:
                return entry.candidate
        raise InputError("it has no winner, so jobs run its first config: name that with --config")
    if registry.target_for(device) != target:
        raise InputError(
            "the daemon has other kernels or versions than this machine, so what runs there is "
            "not known here: name it with --config"
        )
    winners = selection.valid_winners(site, device, answer.winners, lambda *_: None)
    return selection.choose(site, problem.bucket, device, None, winners, answer.blocked)[0]


def _named(problem: Problem, target: Target, text: str) -> Candidate:
    """Parse a config as `Candidate.describe` writes it. A misspelt one is refused."""
    from gemmtune.kernels import registry

    name, *settings = text.split() or [""]
    config: Config = {}
    for setting in settings:
        key, _, word = setting.partition("=")
        config[key] = {"True": True, "False": False}.get(word, word)
        if re.fullmatch(r"-?[0-9]{1,19}", word):
            config[key] = int(word)
    site, kernel = problem.site, registry.kernel_named(name)
    if kernel and site.call and not kernel.declines(site, target.device):
        return Candidate(name, config)  # its space is in a module that is not imported here
    if kernel and not kernel.declines(site, target.device):
        for known in kernel.space(site, target.device):
            if known == config:  # which takes 1 for True, but the key does not
                return Candidate(name, known)
    raise InputError(
        f"{text[:200]!r} is no config of {formatting.shape(problem)}: give a kernel and all its "
        "settings, as `explain` prints them"
    )
