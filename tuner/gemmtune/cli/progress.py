"""Following a job to its end, and showing its results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gemmtune.cli import formatting
from gemmtune.cli.output import print_line, print_note, print_table, printable
from gemmtune.daemon.cpu_problems import LIMITS
from gemmtune.db.jobs import UNFINISHED, JobDetail, TaskResult

_POLL_S = 0.25


def follow(
    submit: Callable[[], JobDetail], fetch: Callable[[int], JobDetail], *, outlives_us: bool = False
) -> JobDetail:
    """Submit a job and poll it, with a progress bar on standard error."""
    with _progress() as show:
        job, pause_s = submit(), _POLL_S
        try:
            show(job)
            while job.state in UNFINISHED:
                time.sleep(pause_s)
                asked = time.monotonic()
                job = fetch(job.id)
                # A job of thousands of tasks is slow to describe: leave the daemon time to tune.
                pause_s = max(_POLL_S, 5 * (time.monotonic() - asked))
                show(job)
        except KeyboardInterrupt:
            if outlives_us:
                print_note(f"Job {job.id} goes on in the daemon: `gemmtune status` shows it.")
            raise
    return job


@contextmanager
def _progress() -> Iterator[Callable[[JobDetail], None]]:
    """Yield a function that shows a job's progress: a live bar, or in a log a line a problem."""
    console = Console(stderr=True)
    activity = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), activity)
    bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
    line = bar.add_task("starting the tuner", total=None)
    logged = None

    def show(job: JobDetail) -> None:
        nonlocal logged
        bar.update(line, total=job.total, completed=job.finished, description=_activity(job))
        if not console.is_interactive and job.finished != logged and job.state in UNFINISHED:
            print_note(f"Job {job.id}: {job.finished} of {job.total} problems finished")
            logged = job.finished

    with bar.live:
        bar.live.transient = True  # after an error, only its line is left
        yield show
    console.print(bar)


def print_results(job: JobDetail, *, with_times: bool = True) -> None:
    """Print a row for each of the job's problems, with its winner or else its state."""
    columns = formatting.WINNER_COLUMNS if with_times else formatting.WINNER_COLUMNS[:1]
    rows = []
    for result in job.results:
        task, winner = result.task, result.winner
        cells = formatting.winner_cells(winner) if winner else (result.state, None, None, None)
        shape = formatting.shape(task.problem, task.loads[0].rows)
        rows.append((_name(result), shape, *cells[: len(columns)], result.trials))
    title = f"Job {job.id}, {job.name}, on {job.device}"
    print_table(("problem", "shape", *columns, "trials"), rows, title)


def print_notes(job: JobDetail, as_json: bool) -> None:
    """Say if no GPU was used, and why each failed task failed."""
    if not job.gpu:
        (print_note if as_json else print_line)(_cpu_notice(job))
    for result in job.results:
        if result.error:
            print_note(f"{_name(result)} {result.state}: {result.error}")
        elif (call := result.task.problem.site.call) and not call.has_reference:
            print_note(f"{_name(result)}: {formatting.check_of(call)}")


def _cpu_notice(job: JobDetail) -> str:
    shrunk = f" Sizes were shrunk to at most {LIMITS}." if job.shrunk else ""
    return (
        f"No GPU: this ran on the CPU, with Triton interpreted.{shrunk} "
        "The times say nothing about a GPU, and the winners are never served to one."
    )


def _name(result: TaskResult) -> str:
    return (
        formatting.label(result.task.label, result.task.problem)
        or result.key[: formatting.KEY_DIGITS]
    )


def _activity(job: JobDetail) -> str:
    trials = sum(result.trials for result in job.results)
    running = next((result for result in job.results if result.state == "running"), None)
    return printable(f"{trials} trials, {_name(running) if running else job.state}")
