"""This process's place in its job: its rank, the members of a group, and the store they share."""

import multiprocessing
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

    `store` gives torch's store, which is not held, so that it ends with the group. With
    `store_survives` it is torchrun's, which restarted ranks find as the dead ones left it.
    """

    store: Callable[[], Any]
    rank: int
    size: int
    store_survives: bool = False


# By process group. `None` marks one that a fork inherited: its connections are the parent's.
_members: weakref.WeakKeyDictionary[Any, Member | None] = weakref.WeakKeyDictionary()
_serves = False


def serve_apart() -> None:
    """Have this process look its winners up by itself, and keep them, as a server's worker does.

    Its ranks' results are shares of a sum, so their kernels may differ. It never calls `refresh`,
    and most of its calls are replays of graphs, which no switch would reach.
    """
    global _serves
    _serves = True


def serves() -> bool:
    return _serves


def member() -> Member | None:
    """This process as a rank, or `None` if it has no process group of its own to share."""
    if _serves or (world := _world()) is None or world.size() == 1:
        return None
    if world in _members:
        return _members[world]
    if dist.get_backend() in ("fake", "mpi"):  # imagined ranks, or no store
        return None
    survives = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return _members.setdefault(world, Member(default_store, world.rank(), world.size(), survives))


def is_rank() -> bool:
    """Whether this process is one of several in a process group that it did not inherit."""
    world = _world()
    return world is not None and world.size() > 1 and _members.get(world, world) is not None


def lacks_store() -> bool:
    """Whether this process is one of several ranks that have no store, as under MPI."""
    return is_rank() and dist.get_backend() == "mpi"


def is_worker() -> bool:
    """Whether another process forked or spawned this one, which is no rank of a group."""
    return not is_rank() and (multiprocessing.parent_process() is not None or _is_fork())


def is_alone() -> bool:
    """Whether this process is the whole job, and was not started as one rank of several."""
    world = _world()
    return (world is None or world.size() == 1) and os.environ.get("WORLD_SIZE", "1") == "1"


def rank() -> int:
    """This process's global rank, from its process group or else from `RANK`."""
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
    return _is_fork() and not any(map(_is_backend_thread, Path("/proc/self/task").iterdir()))


def _is_fork() -> bool:
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _is_backend_thread(task: Path) -> bool:
    try:
        return (task / "comm").read_text().startswith(_BACKEND_THREADS)
    except OSError:  # it has ended
        return False


os.register_at_fork(after_in_child=_disown_world)
if _world() is not None and _was_forked_from_a_rank():
    _disown_world()
