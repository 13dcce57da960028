"""`gemmtune.enable`, which hooks torch and transformers as each is imported."""

import functools
import sys
from types import ModuleType
from typing import Any

from gemmtune.integrations.faults import given_up, is_known, or_stock
from gemmtune.integrations.import_hook import when_imported

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
OLDEST_TRANSFORMERS, NEWEST_TRANSFORMERS = (5, 17), (5, sys.maxsize)

EAGER, COMPILER, EXPERTS = "torch._grouped_mm", "torch.compile", "transformers"


def enable() -> None:
    """Run the rest of this process on gemmtune, as `gemmtune run` does.

    Eager `torch._grouped_mm` runs our kernels, the `inductor` backend gets our pass, and
    transformers models that are made from now on default to the fused expert layer. Call it before
    or after importing those packages. A second call does nothing, nor does one under
    `GEMMTUNE_DISABLE=1`.

    Args:
        It takes none.

    Returns:
        Nothing.

    Raises:
        Nothing. A part that cannot be hooked costs one warning, and runs stock.

    Example:
        >>> gemmtune.enable()
        >>> a, b = torch.ones(3, 4), torch.stack([torch.ones(4, 4), -torch.ones(4, 4)])
        >>> torch._grouped_mm(a, b, torch.tensor([1, 3], dtype=torch.int32))[:, 0]
        tensor([ 4., -4., -4.])
    """
    with or_stock("the program"):
        _watch_imports()


@functools.cache
def _watch_imports() -> None:
    from gemmtune.core import settings

    if not settings.disabled():
        when_imported("torch", _hook_torch)
        when_imported("transformers.modeling_utils", _hook_transformers, EXPERTS)


@functools.cache  # a module may be loaded twice
def _hook_torch(torch: ModuleType) -> None:
    if not is_known("torch", torch.__version__, OLDEST_TORCH, NEWEST_TORCH):
        return
    from gemmtune.core import settings
    from gemmtune.torch_compat import overrides

    with or_stock(EAGER):
        overrides.replace_grouped_mm(_grouped_mm)
    hook_inductor = functools.partial(overrides.replace_inductor, backend_for=_backend)
    when_imported(overrides.COMPILE_FX, hook_inductor, COMPILER)
    if folder := settings.job_folder():
        with or_stock("the report"):
            from gemmtune.runtime import tally

            tally.start(folder)


def _hook_transformers(modeling_utils: ModuleType) -> None:
    version = sys.modules["transformers"].__version__
    if not is_known(EXPERTS, version, OLDEST_TRANSFORMERS, NEWEST_TRANSFORMERS):
        return
    if not given_up.keys() & {"torch", EXPERTS}:
        from gemmtune.integrations.transformers.default_experts import switch_default

        switch_default(modeling_utils.PreTrainedModel)


def _grouped_mm(*arguments: Any) -> Any:
    return _eager_kernel(arguments[0].device.type)(*arguments)


@functools.cache
def _eager_kernel(device: str) -> Any:
    """Our kernel, or else ATen's. It is imported only now, since most processes never call it."""
    from gemmtune.torch_compat.overrides import replaced_kernels

    with or_stock(EAGER):
        from gemmtune.integrations.eager import grouped_mm

        return grouped_mm
    return replaced_kernels[device]


def _backend() -> Any:
    """Our backend, in a form that survives its own faults, or `None` once it has had one."""
    if COMPILER not in given_up:
        with or_stock(COMPILER):
            from gemmtune.compile.backend import Backend

            return Backend(guard=functools.partial(or_stock, COMPILER))
    return None
