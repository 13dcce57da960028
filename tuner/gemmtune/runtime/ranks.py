"""This process's place in its job: its rank, the members of a group, and the store they share."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gemmtune.core.errors import InputError
from gemmtune.torch_compat import default_store

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags
_BACKEND_THREADS = ("pt_gloo", "pt_nccl")


@dataclass(frozen=True, eq=False)
class Member:
    """One rank of a job of `size`, for as long as its process group lasts.

    `store` gives torch's store, which is not held, so that it ends with the group. `restarts` is
    how often the launcher of this `node` has restarted its ranks.
    """

    store: Callable[[], Any]
    rank: int
    size: int
    node: str = ""
    restarts: str = ""


# By process group. `None` marks one that a fork inherited: its connections are the parent's.
_members: weakref.WeakKeyDictionary[Any, Member | None] = weakref.WeakKeyDictionary()


def member() -> Member | None:
    """This process as a rank, or `None` if it has no process group of its own to share."""
    if (world := _world()) is None or world.size() == 1:
        return None
    if world in _members:
        return _members[world]
    if dist.get_backend() == "fake":  # the other ranks are imagined
        return _members.setdefault(world, None)
    launcher = (os.environ.get(name, "") for name in ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"))
    return _members.setdefault(world, Member(default_store, world.rank(), world.size(), *launcher))


def is_alone() -> bool:
    """Whether this process is the whole job, and was not started as one rank of several."""
    world = _world()
    return (world is None or world.size() == 1) and os.environ.get("WORLD_SIZE", "1") == "1"


def rank() -> int:
    if (world := _world()) is not None:
        return world.rank()
    named = os.environ.get("RANK", "")
    return int(named) if named.isdigit() else 0


def ranks_in(group: Any) -> tuple[int, ...] | None:
    """The global ranks of a process group or a device mesh, in order. `None` is the world."""
    if group is None:
        return None
    if dist.is_available():
        if isinstance(group, dist.DeviceMesh):
            return tuple(sorted(group.mesh.flatten().tolist()))
        if group is dist.GroupMember.NON_GROUP_MEMBER:  # what `new_group` gives the other ranks
            return ()
        if isinstance(group, dist.ProcessGroup):
            try:
                return tuple(sorted(dist.get_process_group_ranks(group)))
            except KeyError:
                raise InputError(
                    "torch.distributed does not know this group: pass a live one from new_group"
                ) from None
    raise InputError(f"refresh takes a process group or a device mesh, not {type(group).__name__}")


def _world() -> Any:
    return dist.group.WORLD if dist.is_available() else None


def _disown_world() -> None:
    if (world := _world()) is not None:
        _members[world] = None


def _was_forked_from_a_rank() -> bool:
    """Whether the process group is a parent's, if the fork came before this module's import.

    A fork that makes its own group has the backend's threads. One that inherits a group has not.
    """
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return False
    if not flags & _FORKED_WITHOUT_EXEC:
        return False
    return not any(map(_is_backend_thread, Path("/proc/self/task").iterdir()))


def _is_backend_thread(task: Path) -> bool:
    try:
        return (task / "comm").read_text().startswith(_BACKEND_THREADS)
    except OSError:  # it has ended
        return False


os.register_at_fork(after_in_child=_disown_world)
if _world() is not None and _was_forked_from_a_rank():
    _disown_world()
