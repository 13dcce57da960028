"""Jobs for the launcher of ranks. Each rank imports this, so it needs no compiler."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def record_processes(rank, folder):
    """Start a child outside our process group, as a compiler might, and say who we all are."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    partial = Path(folder, f"{rank.index}.partial")
    partial.write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    partial.rename(partial.with_suffix(".pids"))
    Path(folder, "scratch").write_text(str(rank.folder))
    dist.barrier()


def listening_addresses():
    """The local addresses of this process's listening TCP sockets, as /proc writes them."""
    links = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(os.readlink(path))
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return [
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links
    ]


def add_up(rank, folder):
    record_processes(rank, folder)
    print("noise that must not reach the command's JSON")
    total = torch.tensor([rank.index + 1.0], device=rank.device)
    dist.all_reduce(total)
    return rank.index, total.item(), listening_addresses()


def misbehave(rank, job):
    """The last rank does, while the others wait for it in a collective."""
    how, folder = job
    rank.stage("waiting")
    record_processes(rank, folder)
    if rank.index == rank.world - 1:
        rank.stage("misbehaving")
        if how == "raise":
            raise ValueError("planted\nsecond line")
        if how == "exit":
            print("goodbye", file=sys.stderr, flush=True)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL if how == "die" else signal.SIGSTOP)
        time.sleep(600)
    dist.barrier()


def end_slowly(rank, how):
    """The last rank's connections break well before it is gone, as when a busy GPU holds it up."""

    def linger(end):
        for path in list(Path("/proc/self/fd").iterdir()):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(path.name))) as link:
                if link.family != socket.AF_UNIX and link.getpeername():
                    link.shutdown(socket.SHUT_RDWR)
        time.sleep(4)
        end()

    dist.barrier()
    if rank.index == rank.world - 1:
        time.sleep(0.5)  # for the others to leave the barrier
        if how == "die":
            linger(lambda: os.kill(os.getpid(), signal.SIGKILL))
        leave = os._exit
        os._exit = lambda code: linger(lambda: leave(code))
        torch.empty(1 << 60, dtype=torch.uint8)
    try:
        dist.barrier()
    except RuntimeError as error:
        if how == "abort peers":  # as a collective's own thread does
            print(f"what(): {error}", file=sys.stderr, flush=True)
            os.abort()
        raise


def die(rank, job):
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
