"""A SOURCE that may be a `torch.export` program. Only its sites leave this process."""

import contextlib
import sys
from pathlib import Path
from typing import Any


def is_program(source: str) -> bool:
    return Path(source).suffix.lower() == ".pt2"


def read_source(source: str, backward: bool = False) -> Any:
    if not is_program(source):
        from gemmtune.workloads import sources

        return sources.read_source(source)
    from gemmtune.compile.exported import load_program, sites_of
    from gemmtune.runtime.recording import sites_document

    with contextlib.redirect_stdout(sys.stderr):
        sites = sites_of(load_program(Path(source).expanduser()), backward)
    return sites_document(sites) | {"backward": backward}
