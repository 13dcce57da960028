"""The processes of `gemmtune overhead`: a training step of an expert block, in plain torch.

`first BACKEND MODE` times the first step, compile and all. `steady URL` times later ones. Each
prints one line of JSON.
"""

import contextlib
import json
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemmtune
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.loads import SIGMA
from gemmtune.workloads.models import BUILT_IN, Model

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MODEL = BUILT_IN["dsv2-lite"] if ON_GPU else Model("small", 64, 32, experts=4, top_k=2)
TOKENS = 4096 if ON_GPU else 32
ROUNDS, STEPS_A_ROUND, HOST_CALLS = (60, 10, 200) if ON_GPU else (5, 2, 5)
HOST_ROUNDS, FIRST_NEW_ROWS = 15, 4096

Step = Callable[[], Any]


def expert_block(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """An expert layer in plain torch, for the backend to compile."""
    experts, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(len(down), device=x.device)
    offs = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = aten_grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs).chunk(2, dim=1)
    rows = aten_grouped_mm(functional.silu(gate) * up, down.mT, offs)[order.argsort()]
    return (rows.view(*ids.shape, -1) * gates[..., None]).sum(1)


def make_inputs() -> tuple[list[Tensor], Tensor]:
    """Make the block's arguments, and the gradient of its result."""
    generator = torch.Generator(DEVICE).manual_seed(0)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator, device=DEVICE) * scale).bfloat16()

    experts, hidden, inner = MODEL.experts, MODEL.hidden, MODEL.intermediate
    popularity = normal(experts, scale=SIGMA).float().exp().expand(TOKENS, -1)
    ids = torch.multinomial(popularity, MODEL.top_k, generator=generator)
    gate_up = normal(experts, 2 * inner, hidden, scale=hidden**-0.5)
    down = normal(experts, hidden, inner, scale=inner**-0.5)
    arguments = [normal(TOKENS, hidden), ids, normal(*ids.shape).softmax(1), gate_up, down]
    return [t.requires_grad_(t.is_floating_point()) for t in arguments], normal(TOKENS, hidden)


def make_step(inputs: tuple[list[Tensor], Tensor], backend: str, mode: str = "default") -> Step:
    """Return a function that runs the block's forward and backward passes under this backend."""
    arguments, gradient = inputs
    block = torch.compile(expert_block, backend=backend, mode=mode, fullgraph=True)
    leaves = [argument for argument in arguments if argument.requires_grad]
    return lambda: torch.autograd.grad(block(*arguments), leaves, gradient)


def first(backend: str, mode: str) -> dict[str, float]:
    inputs = make_inputs()
    return {"seconds": _seconds(lambda: make_step(inputs, backend, mode)())}


def steady(url: str) -> dict[str, Any]:
    """Time warm steps against Inductor's: untuned, then with the winners of the daemon at `url`."""
    from gemmtune.runtime import winners

    inputs = make_inputs()
    stock, ours = make_step(inputs, "inductor"), make_step(inputs, "gemmtune")
    _check(ours, stock)
    untuned = _paired({"stock": stock, "ours": ours})

    @contextlib.contextmanager
    def sampling_if(name: str) -> Iterator[None]:
        """Turn sampling on or off. An op decides when it plans a call, so plans are dropped."""
        os.environ["GEMMTUNE_URL"] = "" if name == "unsampled" else url
        winners.drop_plans()
        yield

    winners.clear()
    os.environ["GEMMTUNE_URL"] = url
    gemmtune.refresh()
    _check(ours, stock)
    tuned_sites = sum(bool(record.winners) for record in winners.site_states())
    start_s, thread_s = time.perf_counter(), _reporting_seconds()
    tuned = _paired({"stock": stock, "ours": ours, "unsampled": ours}, sampling_if)
    reporting = (_reporting_seconds() - thread_s) / (time.perf_counter() - start_s)
    with sampling_if("ours"):
        sites, host_us = len(winners.site_states()), _host_us()
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "step": f"{MODEL.name}, {TOKENS} tokens",
        "sites": sites,
        "tuned_sites": tuned_sites,
        "stock_us": 1e6 * statistics.median(untuned["stock"]),
        "untuned": _ratio(untuned["ours"], untuned["stock"]),
        "tuned": _ratio(tuned["ours"], tuned["stock"]),
        # The reporting thread runs through every round, so all of its time is added.
        "sampled": _ratio(tuned["ours"], tuned["unsampled"]) + reporting,
        "host_us": host_us,
    }


def _check(ours: Step, stock: Step) -> None:
    for got, wanted in zip(ours(), stock(), strict=True):
        if not (got.float() - wanted.float()).norm() <= 0.02 * wanted.float().norm():
            sys.exit("the step's gradients differ from those under default torch.compile")


def _seconds(call: Step, times: int = 1) -> float:
    """The mean wall-clock time of a call, so that the host's share counts."""
    _wait()
    start_s = time.perf_counter()
    for _ in range(times):
        call()
    _wait()
    return (time.perf_counter() - start_s) / times


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _paired(
    steps: Mapping[str, Step], setting: Callable[[str], Any] = contextlib.nullcontext
) -> dict[str, list[float]]:
    """Time the steps in rounds of random order, each inside `setting(name)`."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name in random.sample(list(steps), len(steps)):
            with setting(name):
                steps[name]()
                seconds[name].append(_seconds(steps[name], STEPS_A_ROUND))
    return seconds


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def _reporting_seconds() -> float:
    """The CPU time that the reporting threads have used."""
    threads = [t.ident for t in threading.enumerate() if t.name == "gemmtune-report" and t.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)


def _host_us() -> dict[str, float]:
    """The time to issue a grouped GEMM so small that the GPU is never waited for."""
    from gemmtune.runtime.inductor_entry import grouped_mm as op

    a = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE)
    b, offs = a.repeat(4, 1, 1).mT, torch.tensor([8, 8, 40, 64], dtype=torch.int32, device=DEVICE)
    # Rows that depend on the data seldom repeat. Only the first 64 are in a group.
    tall = a.new_ones(FIRST_NEW_ROWS + HOST_ROUNDS * HOST_CALLS, 64)
    unseen = [tall[:rows] for rows in range(len(tall), FIRST_NEW_ROWS, -1)]
    calls = {
        "compiled": lambda: op(a, b, offs, "", [], [], None, False),
        "new rows": lambda: op(unseen.pop(), b, offs, "", [], [], None, False),
        "eager": lambda: gemmtune.grouped_mm(a, b, offs),
        "aten": lambda: aten_grouped_mm(a, b, offs),
    }
    return {
        name: 1e6 * statistics.median(_seconds(call, HOST_CALLS) for _ in range(HOST_ROUNDS))
        for name, call in calls.items()
    }


if __name__ == "__main__":
    task, *words = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        result = first(*words) if task == "first" else steady(*words)
    print(json.dumps(result))
