"""The process that runs one workload. It reads a line of JSON, and writes its report to a file."""

import gc
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from gemmtune.core import snapshot
from gemmtune.core.collector import import_for_good
from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.wire import from_data, to_data
from gemmtune.daemon.validation.workloads import spec_of
from gemmtune.validate.sites.findings import Subject
from gemmtune.validate.specs import CpSpec


def main() -> None:
    """Run the request on standard input, and write its report or its error to `output`."""
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_the_daemon, daemon=True).start()
    import_for_good("torch")
    result: dict[str, Any]
    try:
        if "subjects" in request:
            result = {
                "report": _launch_each(request["subjects"], request["device"], request["timeout_s"])
            }
        else:
            result = {"report": _run(request["workload"], request["device"], request["timed"])}
    except GemmtuneError as error:
        result = {"error": first_line(error)}
    Path(request["output"]).write_text(json.dumps(result))


def _end_with_the_daemon() -> None:
    """Exit as soon as the daemon closes standard input."""
    # The ranks' supervisor does the same for this process.
    while os.read(0, 1):
        pass
    os._exit(1)


def _launch_each(data: Any, device: str, timeout_s: float) -> list[Any]:
    from gemmtune.validate.sites.checks import validate_sites

    pinned, subjects = snapshot.pinned(), from_data(list[Subject], data)
    assert pinned is not None
    return [*map(to_data, validate_sites(subjects, pinned.blocks, device, timeout_s))]


def _run(workload: dict[str, Any], device: str, timed: bool) -> dict[str, Any]:
    """Run a workload and return its report, with its step times if `timed`."""
    from gemmtune import validate
    from gemmtune.daemon.validation.step_timing import step_times

    spec = spec_of(workload, device)
    if isinstance(spec, CpSpec):
        return dict(to_data(validate.validate_cp(spec)))
    report = validate.validate_moe(spec)
    return dict(to_data(report)) | (step_times(report, device) if timed and report.ok else {})


if __name__ == "__main__":
    main()
    gc.freeze()  # or the exit spends a second collecting torch's modules
