"""Download the peers' wheels with pip, and extract what the benchmarks run into FOLDER."""

import argparse
import ast
import copy
import functools
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from gemmtune.bench.external import PACKAGE, ROUTING_MODULE, VLLM_CONFIGS, VLLM_MODULE

# Later releases of DeepGEMM's wheel do not load against torch 2.11.
WHEELS = ("vllm==0.33.0", "sgl-deep-gemm==0.1.4.post1", "sonic-moe==0.1.2.post1")

_MOE = "vllm/model_executor/layers/fused_moe"
_FUNCTIONS = {
    "utils.py": ("enable_swap_ab",),
    "fused_moe.py": (
        "write_zeros_to_output",
        "fused_moe_kernel",
        "invoke_fused_moe_triton_kernel",
        "get_default_config",
        "_prepare_expert_assignment",
    ),
}
_CONFIG = re.compile(
    rf"{_MOE}/configs/(.*NVIDIA_H[12]00\w*(,dtype=fp8_w8a8,block_shape=\[128,128\])?\.json)"
)
# What those functions use of the rest of vLLM, as it is on Hopper with no setting changed.
_HEADER = """\
import functools
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

envs = SimpleNamespace(VLLM_BATCH_INVARIANT=False)
current_platform = SimpleNamespace(is_rocm=lambda: False, is_device_capability=lambda c: c == 90)
resolve_moe_use_td = lambda: False
warn_if_moe_use_td_ineffective = lambda *arguments, **options: None
"""
_ROUTING_FILE = "experts/gpt_oss_triton_kernels_moe.py"
_ROUTING_FUNCTIONS = (
    "_patch_legacy_routing_for_nonpow2_topk",
    "pack_bitmatrix",
    "make_routing_data",
)
_ROUTING_HEADER = """\
import torch
import triton
import triton.language as tl
from triton_kernels.tensor import Bitmatrix

triton_kernels_version = "3.5.1"
"""


def function_source(module: str, name: str) -> str:
    """The text of a module's top-level function, with its decorators."""
    (node,) = (n for n in ast.parse(module).body if getattr(n, "name", None) == name)
    assert isinstance(node, ast.FunctionDef)
    first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return "\n".join(module.splitlines()[first - 1 : node.end_lineno]) + "\n"


def extract_vllm(wheel: zipfile.ZipFile, into: Path) -> None:
    """Write vLLM's Triton kernel and launcher as one module, and its tuned configs for Hopper."""
    parts = [
        function_source(wheel.read(f"{_MOE}/{file}").decode(), name)
        for file, names in _FUNCTIONS.items()
        for name in names
    ]
    (into / VLLM_CONFIGS).mkdir(parents=True, exist_ok=True)
    (into / f"{VLLM_MODULE}.py").write_text("\n\n".join([_HEADER, *parts]))
    for config in filter(None, map(_CONFIG.fullmatch, wheel.namelist())):
        name = re.sub(r"[][=]", "", config[1]).replace(",", "_")
        (into / VLLM_CONFIGS / name).write_bytes(wheel.read(config[0]))


def extract_triton_kernels(wheel: zipfile.ZipFile, into: Path) -> None:
    """Write the `triton_kernels` that vLLM ships, and vLLM's functions that route for it."""
    extract_package(wheel, into, "vllm/third_party/triton_kernels")
    module = wheel.read(f"{_MOE}/{_ROUTING_FILE}").decode()
    parts = [function_source(module, name) for name in _ROUTING_FUNCTIONS]
    patch = f"{_ROUTING_FUNCTIONS[0]}()\n"
    (into / f"{ROUTING_MODULE}.py").write_text("\n\n".join([_ROUTING_HEADER, *parts, patch]))


def extract_package(wheel: zipfile.ZipFile, into: Path, folder: str) -> None:
    """Extract one of a wheel's folders as a top-level package."""
    parents = folder[: folder.rfind("/") + 1]
    for member in wheel.infolist():
        if member.filename.startswith(f"{folder}/"):
            renamed = copy.copy(member)
            renamed.filename = member.filename.removeprefix(parents)
            wheel.extract(renamed, into)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gemmtune.bench.external", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="then put it on PYTHONPATH")
    into = parser.parse_args().folder / PACKAGE
    flags = "--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"
    steps: tuple[list[Callable[[zipfile.ZipFile, Path], None]], ...] = (
        [extract_vllm, extract_triton_kernels],
        [functools.partial(extract_package, folder="deep_gemm")],
        [functools.partial(extract_package, folder="sonicmoe")],
    )
    for requirement, extractions in zip(WHEELS, steps, strict=True):
        with tempfile.TemporaryDirectory(prefix="gemmtune-peers-") as scratch:
            command = [sys.executable, "-m", "pip", "download", *flags, "-d", scratch, requirement]
            if subprocess.run(command).returncode:
                sys.exit(f"pip could not download {requirement}")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for extract in extractions:
                    extract(wheel, into)


if __name__ == "__main__":
    main()
