"""`GEMMTUNE_RECORD`: the job's sites and loads, written to a file as the job goes.

A process adds the calls that it has made since its last write to what the file holds, under a lock,
and replaces the file in one step. So any number of processes may share it, and be killed at will.
"""

import contextlib
import errno
import fcntl
import functools
import json
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import FileIO
from pathlib import Path

from gemmtune.core.buckets import bucket_of
from gemmtune.core.wire import MAX_CALLS, Observation, Sample, from_data, merged_names, to_data
from gemmtune.runtime import distributed
from gemmtune.runtime.forks import no_fork
from gemmtune.runtime.sampling import KEPT_LOADS, Meter

GAP_S = 1.0
LONGEST_GAP_S = 5.0
REST = 20  # times what a write took, before the next, so that a long record does not slow the job
SERVER_PATIENCE = 8  # a server rests this much longer, since its requests wait for the interpreter
LOCK_WAIT_S = 10.0

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # Lustre, unless mounted with flock

_log = logging.getLogger("gemmtune")


def record_path() -> str | None:
    """`GEMMTUNE_RECORD`: the file or folder to write the job's sites to."""
    return os.environ.get("GEMMTUNE_RECORD", "").strip() or None


def sites_document(observations: Iterable[Observation]) -> dict[str, object]:
    """A list of sites, as `gemmtune tune` reads it."""
    return {"gemmtune_sites": 1, "sites": [to_data(observation) for observation in observations]}


class Recorder:
    """Writes the meters' calls from a thread. `collect` gives them the samples that have landed."""

    def __init__(self, meters: Sequence[Meter], collect: Callable[[], None]) -> None:
        self._meters, self._collect = meters, collect
        self._absolute = functools.cache(lambda named: Path(named).expanduser().absolute())
        self._rank, self._warned = 0, False
        self.forget_threads()

    def forget_threads(self) -> None:
        """Start afresh after a fork. The calls so far are the parent's to write."""
        self._thread: threading.Thread | None = None
        self._starting, self._writing = threading.Lock(), threading.Lock()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._written = {meter: meter.calls for meter in self._meters}
        self._unsampled_since: dict[Meter, float] = {}

    def hurry(self) -> None:
        """Write soon, and from then on regularly."""
        if (named := record_path()) is None:
            return
        self._absolute(named)  # the job may change its directory
        self._rank = distributed.rank() or self._rank  # by the exit, the process group may be gone
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="gemmtune-record", daemon=True
                )
                self._thread.start()
        self._wake.set()

    def close(self) -> None:
        """Stop, with no last write."""
        self._closed.set()
        self._wake.set()

    def write(self, last: bool = False) -> None:
        """Add the new calls to the file. Unless it is the `last` time, wait for their loads."""
        if (named := record_path()) is None or not self._writing.acquire(timeout=LOCK_WAIT_S):
            return
        path = self._absolute(named)
        try:
            counts = {meter: meter.calls for meter in list(self._meters)}
            self._collect()
            due = {
                meter: (written, calls)
                for meter, calls in counts.items()
                if calls > (written := self._written.get(meter, 0))
                and (last or self._is_ready(meter, written))
            }
            if due:
                path = self._own_file(path)
                seen = [
                    Observation(m.site, m.samples(*span), None, m.names) for m, span in due.items()
                ]
                _add_to(path, seen)
                self._written |= {meter: calls for meter, (_, calls) in due.items()}
        except OSError as error:
            if not self._warned:
                self._warned = True
                cause = error.strerror or error
                _log.warning("gemmtune: cannot write %s (%s): correct GEMMTUNE_RECORD", path, cause)
        finally:
            self._writing.release()

    def _is_ready(self, meter: Meter, written: int) -> bool:
        """Whether to write a meter's calls now. Grouped ones wait a while for a sampled load."""
        if not meter.site.ragged or meter.has_load(written):
            self._unsampled_since.pop(meter, None)
            return True
        since_s = self._unsampled_since.setdefault(meter, time.monotonic())
        return not meter.in_flight and time.monotonic() - since_s >= GAP_S

    def _own_file(self, path: Path) -> Path:
        """This rank's file, with links resolved, since a write replaces what it names."""
        if os.path.isdir(path):
            path /= "sites.json"
        _refuse_special(path)
        if number := distributed.rank() or self._rank:
            path = path.with_stem(f"{path.stem}-rank{number}")
            _refuse_special(path)
        return Path(os.path.realpath(path))

    def _run(self) -> None:
        """Write regularly, resting for longer after a write that took long."""
        while True:
            self._wake.wait(GAP_S)
            self._wake.clear()
            if self._closed.is_set():
                return
            start_s = time.thread_time()
            self.write()
            rest_s = min(REST * (time.thread_time() - start_s), LONGEST_GAP_S - GAP_S)
            self._closed.wait(rest_s * (SERVER_PATIENCE if distributed.serves() else 1))


def _refuse_special(path: Path) -> None:
    """Raise `OSError` if the path leads to a device, a pipe, a socket or a folder."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(f"{path.name} is not a regular file")


def _add_to(path: Path, new: Sequence[Observation]) -> None:
    """Merge new observations into the record, and replace the file in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with _locked(draft) as file:
        observations = _merged([*_held(path), *new])
        with no_fork:
            content = json.dumps(sites_document(observations)).encode()
        file.truncate(0)
        while content:
            content = content[file.write(content) :]
        os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def _locked(draft: Path) -> Iterator[FileIO]:
    """Open the draft, once no other process is writing it.

    The lock is a POSIX one, which ends with its process, and which a forked child does not inherit.
    """
    deadline = time.monotonic() + LOCK_WAIT_S
    while time.monotonic() < deadline:
        # With no buffer, which a forked child could write out again.
        with FileIO(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "w") as file:
            if _lock(file) and _is_named(file, draft):
                yield file
                return
        time.sleep(0.005)
    raise TimeoutError(f"another process has kept {draft.name} locked")


def _lock(file: FileIO) -> bool:
    """Try to lock the file. On a file system with no locks, this counts as a success."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


def _is_named(file: FileIO, path: Path) -> bool:
    """Whether the path still names the open file: the last writer may have renamed it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _held(path: Path) -> list[Observation]:
    """What the record holds. A file that is no record is moved out of the way."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    if not content.strip():
        return []
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError), no_fork:
        if (document := json.loads(content))["gemmtune_sites"] == 1:
            return from_data(list[Observation], document["sites"])
    kept = path.replace(path.with_name(f"{path.name}.old"))
    _log.warning("gemmtune: %s was no record of sites, and is now %s", path, kept.name)
    return []


def _merged(observations: Iterable[Observation]) -> list[Observation]:
    """Merge the observations into one for each problem."""
    merged: dict[object, Observation] = {}
    for number, it in enumerate(observations):
        buckets = {bucket_of(sample.rows) for sample in it.samples}
        key = (it.site.key, *buckets) if len(buckets) == 1 and not it.solved else number
        if key in merged:
            samples = _latest((*merged[key].samples, *it.samples))
            it = Observation(it.site, samples, None, merged_names(it.names, merged[key].names))
        merged[key] = it
    return list(merged.values())


def _latest(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """The last few loads, with all the calls shared among them."""
    kept = ([sample for sample in samples if sample.sizes] or samples)[-KEPT_LOADS:]
    share, extra = divmod(min(sum(sample.calls for sample in samples), MAX_CALLS), len(kept))
    return tuple(Sample(it.rows, it.sizes, share + (at < extra)) for at, it in enumerate(kept))
