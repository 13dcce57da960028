"""The peers that come from other projects' wheels: three expert layers, and DeepGEMM's GEMMs.

vLLM pins its own torch, so it does not install beside gemmtune. `python -m gemmtune.bench.external
FOLDER` takes the peers from their published wheels, and the benchmarks find them with FOLDER on
`PYTHONPATH`. None of their code is in this package.
"""

import importlib
import sys
from types import ModuleType

PACKAGE = "peer_vendor"
VLLM_MODULE = "peer_vllm_fused_moe"
ROUTING_MODULE = "peer_vllm_oai"  # how vLLM makes the routing of triton_kernels
VLLM_CONFIGS = "vllm_configs"


def import_peer(name: str) -> ModuleType:
    """Import a peer's module. Raises `ImportError`, with the remedy, if it was not extracted."""
    try:
        (folder, *_) = importlib.import_module(PACKAGE).__path__
    except ImportError:
        raise ImportError(
            "it is not here: run `python -m gemmtune.bench.external FOLDER`, "
            "and put FOLDER on PYTHONPATH"
        ) from None
    if folder not in sys.path:  # the packages import themselves by their own names
        sys.path.append(folder)
    return importlib.import_module(name)
