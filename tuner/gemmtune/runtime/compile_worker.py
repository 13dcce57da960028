"""A process that compiles kernels into the cache: one for each line of JSON that it reads."""

import contextlib
import json
import os
import sys

from gemmtune.core.errors import first_line
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.core.wire import from_data

NICENESS = 5


def main() -> None:
    """Answer each request with a line that holds why it failed, or null."""
    os.nice(NICENESS)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # compilers print

    from gemmtune.kernels.registry import kernel_named

    with contextlib.suppress(ImportError):
        import triton.compiler  # noqa: F401  # while the first request is still to come

    for line in sys.stdin:
        failure = None
        try:
            site, candidate, spec = from_data(tuple[Site, Candidate, Device], json.loads(line))
            kernel = kernel_named(candidate.kernel)
            assert kernel is not None
            kernel.compile(site, candidate.config, spec)
        except Exception as error:
            failure = first_line(error)
        print(json.dumps(failure), file=answers, flush=True)
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main()
