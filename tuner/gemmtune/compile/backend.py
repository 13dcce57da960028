"""The `torch.compile` backend: Inductor, with a pass that puts gemmtune's ops in place of GEMMs."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gemmtune.compile.post_grad import Guard, source_digest, visiting, with_pass
from gemmtune.compile.site_cache import SiteCache
from gemmtune.compile.sites import PRODUCT_OPS, SiteUse
from gemmtune.compile.sizes import Sizes
from gemmtune.compile.tallying import GraphTally
from gemmtune.compile.user_kernels import launches_in
from gemmtune.core import settings
from gemmtune.core.errors import first_line, is_from_signal_handler
from gemmtune.core.wire import Solved
from gemmtune.runtime import inductor_entry, tally, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.torch_compat.compile import (
    all_sizes_are_dynamic,
    calling_instead,
    compile_inner,
    give_hints,
    inductor_patches,
    inductor_setting,
    reset_cuda_graphs,
    run_inductor,
)

_log = logging.getLogger("gemmtune")


class Backend:
    """The callable that `torch.compile(backend="gemmtune")` gives each of Dynamo's graphs.

    Our part of a compile runs inside `guard()`. If that swallows an error, Inductor goes on alone.
    """

    __name__ = "gemmtune"

    def __init__(self, guard: Guard = contextlib.nullcontext) -> None:
        self._guard = guard
        self._used_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        patches = inductor_patches(mode, options)
        self._used_cuda_graphs |= inductor_setting("triton.cudagraphs", patches)
        if reason := _why_stock(patches):
            _log.info("gemmtune: the graph is left to Inductor: %s", reason)
            return self._left_whole(module, inputs, patches, name, reason)
        all_dynamic, compilation = all_sizes_are_dynamic(), None
        with self._guard():
            compilation = _Compilation(module, patches, all_dynamic, self._guard)
        if compilation is None:
            return run_inductor(module, inputs, patches, name=name)
        counter = compilation.tally
        patches = with_pass(patches, all_dynamic, counter.layout if counter else "")
        compiled = run_inductor(module, inputs, patches, compilation.compile_graph, name)
        compilation.tell_daemon()
        return counter.counting(compiled) if counter else compiled

    def _left_whole(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        patches: dict[str, Any],
        name: str | None,
        reason: str,
    ) -> Any:
        """Compile with Inductor alone, and give the job's report the reason."""
        counter = None
        with self._guard():
            counter = GraphTally(module, ()) if tally.is_on else None
            if counter:
                counter.leave(module, reason)
        compiled = run_inductor(module, inputs, patches, name=name)
        return counter.counting(compiled) if counter else compiled

    def reset(self) -> None:
        """Free Inductor's CUDA graphs. `torch.compiler.reset` calls this."""
        if self._used_cuda_graphs:
            self._used_cuda_graphs = False
            reset_cuda_graphs()


backend = Backend()


def _why_stock(patches: dict[str, Any]) -> str | None:
    """Why the whole graph must be left to Inductor under these settings, or `None`."""
    if settings.disabled():
        return "GEMMTUNE_DISABLE is set"
    for wrapper in ("cpp_wrapper", "fx_wrapper"):
        if inductor_setting(wrapper, patches):
            return f"with {wrapper} it writes no Python to call the ops from"
    if not inductor_setting("use_post_grad_passes", patches):
        return "use_post_grad_passes is off"
    return None


class _Compilation:
    """The compile of one of Dynamo's graphs, into a forward and later a backward graph."""

    def __init__(
        self, module: GraphModule, patches: dict[str, Any], all_dynamic: bool, guard: Guard
    ) -> None:
        self._sizes, self._guard = Sizes(module), guard
        self._unbacked: dict[SiteUse, Solved] = {}
        plain = sorted((k, v) for k, v in patches.items() if isinstance(v, int | float | str))
        self._site_cache = SiteCache(
            module, (source_digest(), plain, all_dynamic and self._sizes.hints)
        )
        self.tally = (
            GraphTally(module, (source_digest(), plain, all_dynamic)) if tally.is_on else None
        )
        with _harmless():
            if (remembered := self._site_cache.read()) is not None:
                self._announce(remembered)
        with _harmless():
            self._announce(list(launches_in(module, self._sizes)))

    def compile_graph(self, graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        """Compile a forward or backward graph, and look up the sites that the pass finds in it."""
        sizes, is_backward = self._sizes, bool(kwargs.get("is_backward"))
        origins = None
        with self._guard():
            origins = self.tally.origins_in(graph, is_backward) if self.tally else None

        def found(uses: list[SiteUse]) -> None:
            if self.tally and origins:
                self.tally.note_left(graph, origins)
            with _harmless():
                self._site_cache.write(uses, is_backward)
                self._announce(uses)
            if sizes.values:
                # Only now, and only for this graph, so that they reach no cache key.
                positive = {name: max(value, 1) for name, value in sizes.values.items()}
                cleanup.callback(give_hints(sizes.shape_env, positive))

        with (
            contextlib.ExitStack() as cleanup,
            visiting(graph, sizes, found, self._guard),
            calling_instead(
                PRODUCT_OPS, inductor_entry.__name__, origins.numbered if origins else None
            ),
        ):
            compiled = compile_inner(graph, inputs, **kwargs)
        if is_backward:
            self.tell_daemon()
        return compiled

    def tell_daemon(self) -> None:
        """Report the solved row counts. This comes last, since a call soon shows the real ones."""
        unbacked, self._unbacked = self._unbacked, {}
        for use, solved in unbacked.items():
            with self._guard():
                winners.expect(use.site, solved, device_spec(torch.device(use.device)))

    def _announce(self, uses: list[SiteUse]) -> None:
        """Solve the sites' row counts, look their winners up, and start to compile those."""
        solved = self._sizes.solve([use.rows for use in uses])
        by_device: dict[str, list[tuple[Any, int | None, str | None]]] = {}
        unbacked = {}
        for use in uses:
            rows = None
            if use.rows in solved and self._sizes.is_unbacked(use.rows):
                unbacked[use] = solved[use.rows]
            elif use.rows in solved:
                rows = solved[use.rows].rows
            by_device.setdefault(use.device, []).append((use.site, rows, use.family))
        for device, sites in by_device.items():
            winners.announce(sites, device_spec(torch.device(device)))
        self._unbacked |= unbacked


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """Log an error in place of failing the compile: a site's first call looks it up anyway."""
    try:
        yield
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        _log.info("gemmtune: sites are not looked up ahead of their calls: %s", first_line(error))
