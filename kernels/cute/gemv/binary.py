"""Compiles a GEMV kernel with no GPU. It is launched as a plain cubin, like a Triton kernel."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gemmtune.core.keys import content_key
from gemmtune.kernels.build import Build
from gemmtune.kernels.cache import Compiled, scratch_folder
from gemmtune.kernels.cubin import register_use
from gemmtune.kernels.cute.binary import using_the_dsl
from gemmtune.kernels.cute.gemv.variant import Variant
from gemmtune.kernels.tl.binary import parameter_bytes
from gemmtune.kernels.versions import cute_tool_versions, kernels_digest


def compiled(v: Variant) -> tuple[str, bytes]:
    """A variant's PTX and cubin."""
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder, using_the_dsl():
        from gemmtune.kernels.cute.gemv.kernels import compile_variant

        compile_variant(v, f"--keep-cubin --keep-ptx --dump-dir {folder}")
        ptx, cubin = (next(Path(folder).glob(f"*.{kind}")) for kind in ("ptx", "cubin"))
        return ptx.read_text().rstrip("\0"), cubin.read_bytes()


@dataclass(frozen=True)
class GemvBuild(Build):
    """A variant's cubin, with the other fields of a `tl.binary.Binary` as its facts."""

    variant: Variant

    family = "cute"
    typical_s = 1.0

    def key(self) -> str:
        return content_key(("gemv", self.variant, cute_tool_versions(), kernels_digest()))

    def compile(self) -> Compiled:
        ptx, cubin = compiled(self.variant)
        registers, spill_bytes = register_use(cubin)
        return {
            "name": re.findall(r"\.entry\s+(\w+)", ptx)[0],
            "threads": 32 * self.variant.warps,
            "shared_bytes": self.variant.shared_bytes,
            "registers": registers,
            "spill_bytes": spill_bytes,
            "parameter_bytes": parameter_bytes(ptx),
            "chained": True,
            "tensor_maps": [],
        }, cubin
