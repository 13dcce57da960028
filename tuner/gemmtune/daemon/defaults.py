"""Finding a problem's default kernel from a process that has not loaded the kernels.

The kernels import torch, which would stall the daemon's lookups and stay in its memory. So a child
process is asked, with a line of JSON each way. It starts at the first question, and ends when its
input does.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from gemmtune.core.errors import DaemonError, UnsupportedError
from gemmtune.core.problem import Problem
from gemmtune.core.process import same_imports
from gemmtune.core.results import Candidate
from gemmtune.core.target import LIBRARY, Device
from gemmtune.core.wire import from_data, to_data
from gemmtune.db.snapshots import DefaultOf


@dataclass(frozen=True)
class _Question:
    """The arguments of `default_candidate`, as they are sent to the child process."""

    problem: Problem
    device: Device
    family: str | None
    excluded: tuple[Candidate, ...]


@contextlib.contextmanager
def defaults_at(problem: Problem, device: Device) -> Iterator[DefaultOf]:
    """Yield a function that finds the problem's default. It finds none for a user's kernel."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def child() -> "subprocess.Popen[bytes]":
            started = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=os.environ | same_imports(),
            )
            return stack.enter_context(started)

        @functools.cache
        def default_of(family: str | None, excluded: frozenset[Candidate]) -> Candidate | None:
            if problem.site.call:
                return None
            question = _Question(problem, device, family, (*excluded,))
            is_loaded = "gemmtune.kernels.registry" in sys.modules
            return _default(question) if is_loaded else _ask(child(), question)

        yield default_of


def _ask(child: "subprocess.Popen[bytes]", question: _Question) -> Candidate | None:
    """Send a question to the child process, and wait for its answer."""
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        child.stdin.write(json.dumps(to_data(question)).encode() + b"\n")
        answer = json.loads(child.stdout.readline())
    except (OSError, ValueError):
        raise DaemonError(
            f"the process that works out default kernels died: check that {sys.executable} can "
            "import torch, and try again"
        ) from None
    return from_data(Candidate, answer) if answer else None


def _interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _default(question: _Question) -> Candidate | None:
    """Answer a question in this process, which loads the kernels."""
    from gemmtune.kernels.registry import default_candidate

    problem, excluded = question.problem, frozenset(question.excluded)
    family = question.family
    if family is None and not question.device.is_gpu and not _interprets_triton():
        family = LIBRARY  # nothing else runs on the CPU
    try:
        return default_candidate(problem.site, problem.bucket, question.device, family, excluded)
    except UnsupportedError:
        return None


def _main() -> None:
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            default = _default(from_data(_Question, json.loads(line)))
        print(json.dumps(default and to_data(default)), flush=True)


if __name__ == "__main__":
    _main()
