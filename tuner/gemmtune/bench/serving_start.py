"""What the serving plugin adds to a model's start and to its device memory, with warm caches.

    python -m gemmtune.bench.serving_start [--rank deepseek-v3-tp8/fp8] [--layers 60] [--cache DIR]

A stand-in for an engine starts a model on vLLM's kernel, and then under `gemmtune run` on ours. The
GPU must be vacant. It exits 1 if the start takes over 5 s longer. Two short starts fill the caches
first, unless `--cache` names one that an earlier run has left.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gemmtune.bench.processes import PYTHON, environment_in, started
from gemmtune.bench.serving_cases import MODELS, Rank, ranks_of
from gemmtune.bench.serving_engine import Figures, Settings
from gemmtune.workloads.engines import VLLM_CAPTURE_SIZES

MOST_S = 5.0
RANKS = {rank.name: rank for name in MODELS for rank in ranks_of(name)}


def time_start(rank: Rank, layers: int, has_plugin: bool, cache: Path) -> dict[str, float]:
    """Start the stand-in in a new process, and return its figures by name."""
    shard = rank.shard
    sizes = shard.experts, shard.hidden, shard.intermediate, shard.top_k
    settings = Settings(*sizes, rank.is_fp8, rank.ep, VLLM_CAPTURE_SIZES, layers, has_plugin)
    command = [*PYTHON, "-m", "gemmtune.bench.serving_engine", json.dumps(settings)]
    if has_plugin:
        command = [*PYTHON, "-m", "gemmtune", "run", "--", *command]
    start_s = time.monotonic()
    with started(command, environment_in(cache, cache)) as process:
        line = process.communicate()[0].partition("\n")[0]
    if process.returncode:
        sys.exit(f"the stand-in for the engine failed, {'with' if has_plugin else 'without'} ours")
    figures = Figures(*json.loads(line))
    return {
        "start, s": figures.ready_at_s - start_s,
        **{f"  {name}, s": time_s for name, time_s in figures.stages_s.items()},
        **{f"{name}, MiB": size for name, size in figures.memory_mib.items()},
        "host time of a step's replays, us": figures.step_us,
    }


def table_rows(stock: dict[str, float], ours: dict[str, float]) -> Iterator[str]:
    yield f"{'':<36}{'vLLM':>10}{'gemmtune':>10}{'more':>10}"
    for name, theirs in stock.items():
        yield f"{name:<36}{theirs:10.1f}{ours[name]:10.1f}{ours[name] - theirs:+10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rank", default="deepseek-v3-tp8/fp8", choices=RANKS)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the kernels here")
    options = parser.parse_args()
    if options.layers < 2:
        parser.error("give 2 or more layers")
    rank = RANKS[options.rank]
    with tempfile.TemporaryDirectory(prefix="gemmtune-start-") as scratch:
        cache = (options.cache or Path(scratch, "kernels")).absolute()
        for has_plugin in () if cache.exists() else (False, True):
            time_start(rank, 2, has_plugin, cache)
        stock, ours = (time_start(rank, options.layers, it, cache) for it in (False, True))
    print(f"{options.layers} layers of {rank.name}", *table_rows(stock, ours), sep="\n")
    sys.exit(int(ours["start, s"] - stock["start, s"] > MOST_S))


if __name__ == "__main__":
    main()
