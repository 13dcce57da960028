"""Times the layer that the serving plugins run against vLLM's, at each of vLLM's capture sizes.

    python -m gemmtune.bench.serving [--models deepseek-v3,olmoe] [--json FILE]

Each model runs in bf16 and in block FP8, on a tensor-parallel rank and on one of eight
expert-parallel ranks. It exits 1 if a result is wrong or missing, or if a geometric mean of the
speed-ups is under 1 in bf16 or 1.15 in FP8. `python -m gemmtune.bench.external` gets vLLM's kernel.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from gemmtune.bench.case import Measurement
from gemmtune.bench.compile_ahead import MAX_PROCESSES
from gemmtune.bench.external.vllm import Config, vllm_configs, vllm_layer
from gemmtune.bench.floor import measure_rates
from gemmtune.bench.fp8 import BLOCK
from gemmtune.bench.measure import measure
from gemmtune.bench.serving_cases import MODELS, Rank, ServingCase, ranks_of, weights_of
from gemmtune.core.errors import first_line
from gemmtune.core.process import die_with_parent, usable_cpus
from gemmtune.core.wire import to_data
from gemmtune.kernels.registry import describe_device
from gemmtune.runtime import reporting
from gemmtune.runtime.scaled import Scaled
from gemmtune.runtime.selection import compile_defaults
from gemmtune.workloads.engines import VLLM_CAPTURE_SIZES

LEAST_SPEEDUP = {"bf16": 1.0, "fp8": 1.15}
SHOWN_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

Results = dict[Rank, dict[int, Measurement]]  # by tokens


def compile_ahead(ranks: Sequence[Rank], device: torch.device) -> None:
    """Fill the caches on disk: with our defaults, and in other processes with vLLM's kernels."""
    uses: dict[str, list[tuple[Rank, int]]] = defaultdict(list)
    for rank in ranks:
        shard = rank.shard
        sizes = shard.experts, shard.intermediate, shard.hidden, shard.top_k
        for tokens in VLLM_CAPTURE_SIZES:
            for config in vllm_configs(tokens, *sizes, rank.is_fp8).values():
                uses[json.dumps([config, rank.is_fp8], sort_keys=True)].append((rank, tokens))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(MAX_PROCESSES, usable_cpus()), context, die_with_parent) as pool:
        for key, cases in uses.items():
            pool.submit(_compile_vllm, json.loads(key)[0], cases, device)
        sites = [site for rank in ranks for site in rank.sites().values()]
        compile_defaults(sites, describe_device(device))


def _compile_vllm(config: Config, cases: Sequence[tuple[Rank, int]], device: torch.device) -> None:
    """Run vLLM's layer once for each case, on experts that share one matrix to save memory."""

    def stack(rank: Rank, n: int, k: int) -> torch.Tensor | Scaled:
        count, dtype = rank.shard.experts, torch.float8_e4m3fn if rank.is_fp8 else torch.bfloat16
        values = torch.empty(n, k, dtype=dtype, device=device).expand(count, n, k)
        scale = torch.ones(count, n // BLOCK, k // BLOCK, device=device)
        return Scaled(values, scale) if rank.is_fp8 else values

    for rank, tokens in cases:
        hidden, inner = rank.shard.hidden, rank.shard.intermediate
        experts = rank.experts(stack(rank, 2 * inner, hidden), stack(rank, hidden, inner))
        x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=device)
        ids = torch.tensor(rank.ids[:tokens], dtype=torch.int32, device=device)
        with contextlib.suppress(Exception):  # it fails again, and is reported, when it is timed
            vllm_layer(config, x, *weights_of(experts), ids, ids.float(), experts.expert_map)


def speedups(by_tokens: dict[int, Measurement]) -> dict[int, float]:
    """The speed-up at each size where both layers ran and were right."""
    times = {tokens: measured.times_us for tokens, measured in by_tokens.items()}
    return {n: us["vllm"] / us["gemmtune"] for n, us in times.items() if len(us) == 2}


def table_rows(rank: Rank, by_tokens: dict[int, Measurement]) -> Iterator[str]:
    """A rank's times at some of the sizes, its speed-ups over all of them, and any errors."""
    found = speedups(by_tokens)
    cells = [
        "{gemmtune:.0f}/{vllm:.0f}".format(**by_tokens[n].times_us) if n in found else "-"
        for n in SHOWN_SIZES
    ]
    if found:
        worst = min(found, key=found.__getitem__)
        cells += f"{statistics.geometric_mean(found.values()):.3f}", f"{found[worst]:.2f}@{worst}"
    yield _row(rank.name, cells)
    sizes = defaultdict(list)
    for tokens, measured in by_tokens.items():
        for name, error in measured.errors.items():
            sizes[f"{name} {error}"].append(tokens)
    yield from (f"  {error}, at {tokens} tokens" for error, tokens in sizes.items())


def _row(name: str, cells: Sequence[object]) -> str:
    return f"{name:<21}" + "".join(f"{cell!s:>10}" for cell in cells)


def verdicts(results: Results) -> Iterator[tuple[str, bool]]:
    """For each format, without and with expert parallelism: its mean, and whether that passes."""
    classes: dict[tuple[str, bool], list[Rank]] = defaultdict(list)
    for rank in results:
        classes["fp8" if rank.is_fp8 else "bf16", rank.ep > 1].append(rank)
    for (form, is_split), ranks in classes.items():
        found = [each for rank in ranks for each in speedups(results[rank]).values()]
        cases, least = sum(len(results[rank]) for rank in ranks), LEAST_SPEEDUP[form]
        mean = statistics.geometric_mean(found) if found else 0.0
        passes = len(found) == cases and mean >= least
        name = f"{form} {'with' if is_split else 'without'} expert parallelism"
        text = f"{name:<32}{mean:.3f}x over {len(found)} of {cases} cases  (at least {least:g})"
        yield text + "  MISSED" * (not passes), passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", default=",".join(MODELS), help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every case here")
    parser.add_argument("--only", choices=("compile", "time"), help="do one of the two steps")
    options = parser.parse_args()
    if not (names := dict.fromkeys(options.models.split(","))).keys() <= MODELS.keys():
        parser.error(f"--models is {options.models}: use {', '.join(MODELS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch sees none")
    ranks, device = [rank for name in names for rank in ranks_of(name)], torch.device("cuda", 0)
    try:
        if options.only != "time":
            compile_ahead(ranks, device)
    except ImportError as error:
        parser.error(f"vLLM's kernel is needed, and {first_line(error)}")
    if options.only == "compile":
        return
    rates, results = measure_rates(device), Results()
    print(f"Microseconds of gemmtune/vLLM on {torch.cuda.get_device_name(device)}")
    print(_row("tokens", [*SHOWN_SIZES, "speed-up", "least"]))
    with reporting.muted():
        for rank in ranks:
            cases = (ServingCase(rank, tokens) for tokens in VLLM_CAPTURE_SIZES)
            results[rank] = {case.tokens: measure(case, device, ["vllm"], rates) for case in cases}
            print(*table_rows(rank, results[rank]), sep="\n", flush=True)
            if options.json:
                every = [measured for own in results.values() for measured in own.values()]
                options.json.write_text(json.dumps([to_data(measured) for measured in every]))
    texts, passes = zip(*verdicts(results), strict=True)
    print(*texts, sep="\n")
    sys.exit(int(not all(passes)))


if __name__ == "__main__":
    main()
