"""Whether another process is using a GPU, even where NVML's pids are the host's, or are hidden."""

import time

from gemmtune.search.measure.gpu_state import Usage, usage_of
from gemmtune.search.protocols import UnavailableError

SETTLE_S = 2.0  # a process that has just ended lingers in NVML's figures
POLL_S = 0.1
# What gives an unlisted process away.
HIDDEN_BYTES = 1 << 30
HIDDEN_PERCENT = 30


class ContentionMonitor:
    """Detects other processes on a GPU by counting NVML's entries, since pids may not be ours.

    The worker takes the GPU only when it is vacant, and is ended at any doubt. So a pause is only
    ever kept up by what NVML shows while we have nothing on the GPU.
    """

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._own_entries = 1
        self._entries_seen = 0
        self._overhead_bytes = 0

    @property
    def hidden(self) -> bool:
        """Whether NVML leaves our own worker out of its list."""
        return self._own_entries == 0

    def require_vacant(self, settle_s: float = 0.0) -> None:
        """Raise `UnavailableError` unless the GPU is unused, by us too, within `settle_s`."""
        deadline = time.monotonic() + settle_s
        while reason := _occupant(usage_of(self._uuid)):
            if time.monotonic() >= deadline:
                raise UnavailableError(reason)
            time.sleep(POLL_S)

    def note_arrival(self, held_bytes: int) -> None:
        """Note how our worker appears in NVML, just after it has taken a vacant GPU."""
        usage = usage_of(self._uuid)
        entries = len(usage.pids)
        # Extra entries are ours if they come with our worker twice running.
        self._own_entries = entries if entries == self._entries_seen else min(entries, 1)
        self._entries_seen = entries
        self._overhead_bytes = (usage.used_bytes or 0) - held_bytes

    def require_alone(self, held_bytes: int) -> None:
        """Raise `UnavailableError` if another process has joined our worker on the GPU.

        `held_bytes` is what our worker's allocator holds, and matters only if the worker is
        `hidden`.
        """
        usage = usage_of(self._uuid)
        used = usage.used_bytes
        grown_bytes = 0 if used is None else used - held_bytes - self._overhead_bytes
        if len(usage.pids) > self._own_entries or (self.hidden and grown_bytes > HIDDEN_BYTES):
            raise UnavailableError("another process has started to use the GPU")


def _occupant(usage: Usage) -> str | None:
    """Describe the process that is using the GPU, or return `None` if there is none."""
    if usage.pids:
        return f"another process is using the GPU (pid {', '.join(map(str, usage.pids))})"
    # A desktop has memory and some load for as long as it runs.
    used_bytes = usage.used_bytes or 0
    if usage.displays or (used_bytes <= HIDDEN_BYTES and usage.percent < HIDDEN_PERCENT):
        return None
    memory = f"{used_bytes >> 20} MiB in use, " if used_bytes else ""
    figures = f"{memory}{usage.percent}% busy"
    return f"another process, which NVML does not list, is using the GPU ({figures})"
