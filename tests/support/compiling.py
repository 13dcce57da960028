"""Compiles a family's defaults and a sample of its space for an H100, and reports on each.

It answers each name in `REPORTS` that it reads with a line of JSON.
"""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from gemmtune.core.collector import collector_paused
from gemmtune.core.target import H100, Device
from gemmtune.kernels import cubin
from gemmtune.kernels.cute.binary import compile_to_files
from gemmtune.kernels.cute.variant import variant_for
from gemmtune.kernels.moe import permute
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.kernels.moe.graphs import up_graph
from gemmtune.kernels.moe.local_ids import local_ids_entry
from gemmtune.kernels.moe.quantise import quantise_entry, quantising_route_entries
from gemmtune.kernels.moe.sort import route_entries
from gemmtune.kernels.registry import default_candidate
from gemmtune.kernels.tl.binary import binary_for
from gemmtune.kernels.tl.driver import parameter_formats
from gemmtune.kernels.tl.finish import fill_entry, finish_entries_for
from gemmtune.kernels.tl.launch import gemm_entry_for
from gemmtune.kernels.tl.signature import clear_tail_entry
from gemmtune.kernels.tl.space import shared_bytes as estimated_bytes
from gemmtune.kernels.tl.variant import Variant
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import BUILT_IN
from support.epilogues import EPILOGUES, with_epilogue
from support.kernels import BUSY_EPILOGUE, KERNELS, covering, site_of
from support.sampling import FULL
from support.scaled import packed_site, scaled_site

TRAINING = [site_of("ragged_m", "kk"), site_of("ragged_m", "kn"), site_of("ragged_k", "mn")]
SHAPED = [
    with_epilogue(site_of(form, n=1024, k=512), EPILOGUES[name])
    for form, name in (("ragged_m", "swiglu"), ("dense", "mxfp4"), ("dense", "blockwise fp8"))
]
OTHERS = [
    site_of("ragged_m", "kk", dtype="float8_e4m3fn"),
    site_of("ragged_m", "kk", epilogue=BUSY_EPILOGUE),
    site_of("dense", "kn", dtype="float16"),
    site_of("batched", "mk"),
    site_of("ragged_n", "kk"),
    site_of("dense", "kk", dtype="float32", n=67, aligned=False),
]


def sass_of(binary):
    """A cubin's instructions. `cuobjdump` would also have their data flow analysed, at length."""
    nvdisasm = Path(cubin._cuobjdump()).with_name("nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        command = [nvdisasm, "--print-code", "--no-dataflow", file.name]
        return subprocess.check_output(command, text=True)


def build(kernel, site, config):
    """Shared bytes, and the cubin."""
    if kernel.family == "cute":
        variant = variant_for(site, config)
        with tempfile.TemporaryDirectory() as folder:
            return variant.shared_bytes, collector_paused()(compile_to_files)(
                variant, Path(folder), "gemm"
            )[1]
    kernel.compile(site, config, H100)
    entry = gemm_entry_for(site, config, H100, kernel.tma)
    binary = binary_for(entry, H100.arch)
    parameter_formats(entry.arguments, binary)  # raises if the launcher would misplace an argument
    return binary.shared_bytes, binary.cubin


def report(kernel, site, config, default):
    shared_bytes, binary = build(kernel, site, config)
    sass = sass_of(binary)
    return {
        "kernel": kernel.name,
        "site": site.describe(),
        "config": config,
        "default": default,
        "tma": kernel.name != "triton.pointer",
        "shared_bytes": shared_bytes,
        "spill_bytes": cubin.register_use(binary)[1],
        "tma_loads": sass.count("UTMALDG"),
        "waits_with_one_pending": sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x1"),
        "waits": sass.count("WARPGROUP.DEPBAR"),
        "fp8_wgmmas": sass.count("QGMMA"),
        "first_accesses": [
            re.findall(r"\b(ACQBULK|PREEXIT|LDG|STG|LDGSTS|UTMALDG)\b", function)[0]
            for function in re.split(r"\.section\s+\.text\.", sass)[1:]
        ],
    }


def reports(kernel):
    for seed, site in enumerate(TRAINING + OTHERS + SHAPED):
        if kernel.declines(site, H100):
            continue
        row_counts = (4, 200, 40_000) if site in TRAINING else (40_000,)
        configs = [kernel.default(site, rows, H100) for rows in row_counts]
        for config in {json.dumps(config): config for config in configs}.values():
            yield report(kernel, site, config, default=True)
        if site in TRAINING:
            site = dataclasses.replace(site, groups=200)
            for config in covering(kernel.space(site, H100), most=2 if FULL else 1, seed=seed):
                yield report(kernel, site, config, default=False)


def layer_reports():
    """An FP8 layer's first GEMM, every Triton kernel but the GEMM, and a 16-bit first GEMM."""
    tokens = permute.Tokens("bfloat16", 2048, 8)
    site = layer_sites(BUILT_IN["qwen3-30b"], "bfloat16", backward=False)["gate_up forward"]
    config = default_candidate(site, 128, H100).config
    routing_and_quantising, sorting_and_quantising, _ = quantising_route_entries(
        torch.int64, 256, tokens, 128, H100
    )
    entries = [
        routing_and_quantising,
        *route_entries(torch.int64, 512, H100),
        permute.invert_entry(tokens, H100, "bfloat16"),
        local_ids_entry(torch.int64, torch.int32, H100),
        quantise_entry(tokens, 128, H100),
        sorting_and_quantising,
        permute.gather_entry(tokens, H100),
        permute.combine_entry(tokens, H100, "bfloat16", "float32"),
        gemm_entry_for(site, config, H100, tma=False),
    ]
    finished = with_epilogue(site_of("ragged_m", n=1024, k=512), EPILOGUES["column statistics"])
    tail = Variant("ragged_m", "bfloat16", True, False, (1, 1, 1), 8, 256)
    others = [*finish_entries_for(finished, H100, "bfloat16"), clear_tail_entry(tail)]
    others.append(fill_entry(with_epilogue(finished, EPILOGUES["glu"]), H100))
    fp8 = up_graph(named_activation("swiglu", False, "bfloat16"), "bfloat16", False, False, 128)
    scaled = scaled_site(n=512, k=7168, groups=256, top_k=8, epilogue=fp8)
    few = default_candidate(scaled, 64, H100, "triton").config
    for entry in [gemm_entry_for(scaled, few, H100, tma=False), *others, *entries]:
        binary = binary_for(entry, H100.arch)
        parameter_formats(entry.arguments, binary)
        sass = sass_of(binary.cubin)
        accesses = Counter(re.findall(r"\b(?:LDG|STG|LDGSTS)\.[.\w]+", sass))
        yield {
            "name": entry.function,
            "spill_bytes": binary.spill_bytes,
            "fp8_mmas": sass.count("QGMMA"),
            "chained": binary.chained,
            "order": re.findall(r"\b(ACQBULK|PREEXIT|LDG|STG|LDGSTS|UTMALDG)\b", sass),
            "config": config,
        } | accesses


def older_reports():
    """Products with a transposed left operand, on cards of 99 KB."""
    kernel, large = KERNELS["triton.pointer"], {"block_m": 128, "block_n": 256, "stages": 3}
    for arch, form, majors, wanted in (
        (86, "ragged_k", "mn", large),
        (89, "ragged_k", "mn", large),
        (80, "ragged_m", "kn", {"block_m": 32, "block_k": 64, "swap_ab": True}),
    ):
        card, site = Device("99 KB", arch, 84, 101_376), site_of(form, majors, m=2048, n=1536)
        config = next(c for c in kernel.space(site, card) if wanted.items() <= c.items())
        binary = binary_for(gemm_entry_for(site, config, card, tma=False), arch)
        sass = sass_of(binary.cubin)
        yield {
            "spill_bytes": binary.spill_bytes,
            "estimate_over_bytes": estimated_bytes(site, config, card) - binary.shared_bytes,
            "wide_loads": re.findall(r"\b(LDG|LDGSTS)\.E[.\w]*\.128", sass),
        }


def packed_reports():
    """The Triton defaults on MXFP4: a forward pass, and a data gradient in each 16-bit dtype."""
    for axis, dtype in (("k", "bfloat16"), ("n", "bfloat16"), ("n", "float16")):
        site = packed_site(axis, n=2880, k=2880, dtype=dtype)
        chosen = default_candidate(site, 64, H100, "triton")
        _, binary = build(KERNELS[chosen.kernel], site, chosen.config)
        sass = sass_of(binary)
        yield {
            "spill_bytes": cubin.register_use(binary)[1],
            "multiplied": sorted(set(re.findall(r"HGMMA\.\w+\.F32\.(\w+)", sass))),
            "left_in_flight": bool(re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x[1-9]", sass)),
            "from_registers": bool(re.search(r"HGMMA\S+ R\d+, R\d+, gdesc", sass)),
        }


def family_reports(family):
    return [found for it in KERNELS.values() if it.family == family for found in reports(it)]


REPORTS = {
    "triton": lambda: family_reports("triton"),
    "cute": lambda: family_reports("cute"),
    "layer": layer_reports,
    "older": older_reports,
    "packed": packed_reports,
}

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever a compiler prints
    for name in sys.stdin:
        print(json.dumps(list(REPORTS[name.strip()]())), file=answers, flush=True)
