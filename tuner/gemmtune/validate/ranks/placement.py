"""Which device each rank gets, and so what carries their collectives."""

from dataclasses import dataclass

import torch

from gemmtune.core.errors import InputError
from gemmtune.validate.report import Transport


@dataclass(frozen=True)
class Placement:
    """The device of each rank, and the transport between them."""

    transport: Transport
    devices: tuple[str, ...]

    @property
    def world(self) -> int:
        return len(self.devices)

    @property
    def on_gpu(self) -> bool:
        return self.transport != "gloo-cpu"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.devices[0]) if self.on_gpu else "cpu"


def place(world: int, device: str) -> Placement:
    """Give each rank a GPU if there are enough, else one to all. `cuda:N` puts all on that one."""
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not gpus):
        return Placement("gloo-cpu", ("cpu",) * world)
    index = int(device.partition(":")[2] or 0)
    if index >= gpus:
        fix = f"use cuda:0 to cuda:{gpus - 1}" if gpus else "use cpu"
        raise InputError(f"device is {device}, but torch sees {gpus} GPUs: {fix}")
    if world == 1 or (":" not in device and gpus >= world):
        return Placement("nccl", tuple(f"cuda:{index + rank}" for rank in range(world)))
    return Placement("gloo-shared-gpu", (f"cuda:{index}",) * world)
