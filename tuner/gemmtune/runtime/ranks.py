"""What the ranks of a job tell each other. It is JSON, never a pickle."""

import hashlib
import json
import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gemmtune.core.wire import from_data, to_data
from gemmtune.torch_compat import default_store

T = TypeVar("T")


def is_alone() -> bool:
    """Whether this process is the whole job, and was not started as one rank of several."""
    return _world_size(None) == 1 and os.environ.get("WORLD_SIZE", "1") == "1"


def rank() -> int:
    if _has_started():
        return dist.get_rank()
    named = os.environ.get("RANK", "")
    return int(named) if named.isdigit() else 0


def first_stamp(ours: int) -> int:
    """The stamp of whichever rank offered one first. No rank waits for another."""
    if _world_size(None) == 1:
        return ours
    return int(default_store().compare_set("gemmtune/stamp", "", str(ours)))


def gather(message: T, group: Any) -> list[T]:
    """The distinct messages of the group's ranks, in the same order on all. A collective.

    Ranks mostly say the same, so digests go round first, and each text is sent at most once.
    """
    if (size := _world_size(group)) <= 1:
        return [message]
    device = _device_of(group)
    text = json.dumps(to_data(message), sort_keys=True).encode()
    digest = int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)
    heads = torch.zeros(size, 2, dtype=torch.int64, device=device)
    dist.all_gather(list(heads), torch.tensor([digest, len(text)], device=device), group)
    senders: dict[tuple[int, int], int] = {}
    for sender, (their_digest, length) in enumerate(heads.tolist()):
        senders.setdefault((their_digest, length), sender)
    if len(senders) == 1:
        return [message]
    messages = []
    for (_, length), sender in senders.items():
        content = bytearray(text if sender == dist.get_rank(group) else length)
        carried = torch.frombuffer(content, dtype=torch.uint8).to(device)
        dist.broadcast(carried, group=group, group_src=sender)
        messages.append(from_data(type(message), json.loads(carried.cpu().numpy().tobytes())))
    return messages


def _has_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _world_size(group: Any) -> int:
    """-1 on a rank that is not in the group."""
    return dist.get_world_size(group) if _has_started() else 1


def _device_of(group: Any) -> torch.device:
    """The CPU where the group allows it, since reading from a GPU waits for the step."""
    if "cpu:" in dist.get_backend_config(group) or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
