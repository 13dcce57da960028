"""Times how long the host takes to issue each kind of call, and holds that to its bound.

    python -m gemmtune.bench.host_time

Each figure is the best of many rounds of small calls, none of which waits for the GPU. The exit
status is 1 if any figure is past its bound.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import silu

import gemmtune
from gemmtune.bench.overhead import Figure
from gemmtune.core.results import Candidate
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.kernels import registry
from gemmtune.runtime.scaled import Scaled
from gemmtune.workloads.sites import contiguous_site

BOUND_US = 25.0
NEW_ROWS_EPILOGUE_BOUND_US = 35.0
LAYER_BOUND_US = 60.0
LOAD_BOUND_MS = 50.0
ROUNDS, CALLS = 20, 100
ROWS, ENDS = 256, (100, 100, 256)
CUTE = "cute.hopper"
LAYER_CALLS = 50  # few enough that the driver's queue of launches never fills
LAYER_TOKENS = (1, 64, 2048)
TRAINING = "forward of training"
QWEN3_30B = 128, 8, 2048, 768  # the experts, top k, and the hidden and inner widths

Call = Callable[[Tensor], object]

_new_row_counts = itertools.count(4097)  # shared, so that no case sees a count that another has


def measure(device: torch.device, rounds: int = ROUNDS, calls: int = CALLS) -> Iterator[Figure]:
    """Time every case on the default kernels and, if it runs here, on CuTe's."""
    yield from _time_cases("default", None, 128, device, rounds, calls)
    if not _has_cute(device):
        return
    default = registry.default_candidate
    # Most of CuTe's winners take their tiles from a counter, which the host must hand them. A site
    # keeps its first default, so each schedule has a width of its own.
    for label, dynamic, width in (("cute", False, 128), ("cute dynamic", True, 256)):

        def scheduled(*arguments: Any, dynamic: bool = dynamic) -> Candidate:
            return Candidate(CUTE, {**default(*arguments).config, "dynamic": dynamic})

        with mock.patch.object(registry, "default_candidate", scheduled):
            yield from _time_cases(label, "cute", width, device, rounds, calls)
    yield Figure("cute: loading a cached kernel", _load_ms(device), "ms", LOAD_BOUND_MS)


def measure_layer(
    device: torch.device,
    rounds: int = ROUNDS,
    calls: int = LAYER_CALLS,
    sizes: tuple[int, int, int, int] = QWEN3_30B,
) -> Iterator[Figure]:
    """Time `moe` on its default kernels: with each format of weights, with `out=`, and to train."""
    experts, top_k, hidden, inner = sizes

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def in_mxfp4(stack: Tensor) -> Scaled:
        *outer, k = stack.shape
        codes = torch.randint(256, (*outer, k // 2), dtype=torch.uint8, device=device)
        scale = torch.ones(*outer, k // MX_BLOCK, device=device).to(torch.float8_e8m0fnu)
        return Scaled(codes.view(torch.float4_e2m1fn_x2), scale)

    plain = normal(experts, 2 * inner, hidden), normal(experts, hidden, inner)
    formats: dict[str, tuple[Any, Any]] = {
        "bf16": plain,
        "FP8": (gemmtune.quantise(plain[0], (128, 128)), gemmtune.quantise(plain[1], (128, 128))),
        "MXFP4": (in_mxfp4(plain[0]), in_mxfp4(plain[1])),
    }
    trained = plain[0].detach().requires_grad_(), plain[1].detach().requires_grad_()

    def layer(weights: tuple[Any, Any], routing: Any, out: Tensor | None = None) -> Call:
        ids, chances = routing.indices, routing.values
        return lambda x: gemmtune.moe(x, *weights, ids, chances, out=out)

    cases: dict[str, tuple[Call, Tensor]] = {}
    for tokens in LAYER_TOKENS:
        x, routing = normal(tokens, hidden), normal(tokens, experts).softmax(-1).topk(top_k)
        name = f"moe, {tokens} token{'s' * (tokens > 1)}"
        for label, weights in formats.items():
            cases[f"{name}, {label}"] = layer(weights, routing), x
            cases[f"{name}, {label}, out="] = layer(weights, routing, torch.empty_like(x)), x
        cases[f"{name}, {TRAINING}"] = layer(trained, routing), x
    best_us = dict.fromkeys(cases, math.inf)
    for _, (name, (call, x)) in itertools.product(range(rounds), cases.items()):
        best_us[name] = min(best_us[name], _mean_us(call, [x] * calls))
    for name, time_us in best_us.items():
        yield Figure(name, time_us, "us", None if name.endswith(TRAINING) else LAYER_BOUND_US)


def report(figures: Iterable[Figure]) -> int:
    """Print each figure beside its bound, and return the exit status."""
    status = 0
    for figure in figures:
        past = figure.limit is not None and figure.value > figure.limit
        status |= past
        line = f"{figure.name:<56}{figure.value:8.1f} {figure.unit}"
        line += "" if figure.limit is None else f"  (at most {figure.limit:g})"
        print(line + ("  TOO SLOW" if past else ""), flush=True)
    return status


def _has_cute(device: torch.device) -> bool:
    return registry.kernel_named(CUTE) is not None and registry.describe_device(device).arch == 90


def _time_cases(
    label: str, kernel: Any, width: int, device: torch.device, rounds: int, calls: int
) -> Iterator[Figure]:
    """Time each case with `kernel` forced and N = K = `width`, in and out of inference mode."""

    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.bfloat16, device=device)

    def new_rows() -> list[Tensor]:
        counts = list(itertools.islice(_new_row_counts, rounds * calls))
        tall = ones(counts[-1], width)
        return [tall[:rows] for rows in counts]

    a, b = ones(ROWS, width), ones(len(ENDS), width, width).mT
    offs = torch.tensor(ENDS, dtype=torch.int32, device=device)
    bias, biases = ones(width), ones(len(ENDS), width)
    w, turned, stack = b[0], a.T, a.view(2, -1, width)
    cases: dict[str, Call] = {
        "grouped": lambda x: gemmtune.grouped_mm(x, b, offs, kernel=kernel),
        "wgrad": lambda x: gemmtune.grouped_mm(turned, x, offs, kernel=kernel),
        "dense": lambda x: gemmtune.mm(x, w, kernel=kernel),
        "3-D": lambda _: gemmtune.mm(stack, w, kernel=kernel),
        "epilogue": lambda x: gemmtune.grouped_mm(
            x, b, offs, lambda y: silu(y + bias), kernel=kernel
        ),
        "dense epilogue": lambda x: gemmtune.mm(x, w, lambda y: silu(y + bias), kernel=kernel),
        "per_group": lambda x: gemmtune.grouped_mm(
            x, b, offs, lambda y: silu(y + gemmtune.per_group(biases, offs, y)), kernel=kernel
        ),
    }
    cases |= {
        f"{name}, new rows": cases[name] for name in ("grouped", "epilogue", "dense epilogue")
    }
    inputs = {
        (name, inference): new_rows() if name.endswith("new rows") else [a] * (rounds * calls)
        for name, inference in itertools.product(cases, (False, True))
    }
    # The cases take turns, so that a spell in which the host is slow spoils no case's best round.
    best_us = dict.fromkeys(inputs, math.inf)
    for first, (name, inference) in itertools.product(range(0, rounds * calls, calls), inputs):
        with torch.inference_mode(inference):
            time_us = _mean_us(cases[name], inputs[name, inference][first : first + calls])
        best_us[name, inference] = min(best_us[name, inference], time_us)
    for (name, inference), time_us in best_us.items():
        mode = ", inference mode" if inference else ""
        bound_us = NEW_ROWS_EPILOGUE_BOUND_US if name.endswith("epilogue, new rows") else BOUND_US
        yield Figure(f"{label}: {name}{mode}", time_us, "us", bound_us)


def _mean_us(call: Call, inputs: list[Tensor]) -> float:
    """The host's mean time for a call on each input, starting from an idle GPU."""
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    start_s = time.perf_counter()
    for x in inputs:
        call(x)
    return 1e6 * (time.perf_counter() - start_s) / len(inputs)


def _load_ms(device: torch.device) -> float:
    """The median time to load a CuTe kernel that is in the disk cache."""
    from gemmtune.kernels.cute import binary
    from gemmtune.kernels.cute.variant import variant_for

    kernel, spec = registry.kernel_named(CUTE), registry.describe_device(device)
    assert kernel is not None
    site = contiguous_site("ragged_m", "bfloat16", 4000, 136, 200, groups=4)
    config = kernel.default(site, 4000, spec)
    kernel.load(site, config, spec)
    times_ms = []
    for _ in range(5):
        start_s = time.perf_counter()
        binary.host_function.__wrapped__(variant_for(site, config))  # past the cache in memory
        times_ms.append(1e3 * (time.perf_counter() - start_s))
    return statistics.median(times_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=("gemms", "layer"), help="time only these calls")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"Host time on {torch.cuda.get_device_name(device)}")
    if not _has_cute(device):
        print("CuTe's cases are skipped: they need a Hopper GPU and the cute extra")
    parts = {"gemms": measure(device), "layer": measure_layer(device)}
    sys.exit(report(parts[only] if only else itertools.chain(*parts.values())))


if __name__ == "__main__":
    main()
