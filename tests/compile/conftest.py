import logging
import uuid

import pytest
import torch
from torch._dynamo.utils import counters

from gemmtune.compile import backend
from gemmtune.runtime import winners
from gemmtune.torch_compat.compile import run_post_grad_passes
from support.graphs import Graphs
from support.mock_daemon import daemon, ran  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_compiler(caplog, tmp_path, monkeypatch):
    """Inductor's cache of graphs is each test's own. Its cache of C++ headers is not."""
    caplog.set_level(logging.DEBUG, "gemmtune")
    monkeypatch.setattr("gemmtune.compile.site_cache.inductor_cache_directory", lambda: tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    winners.clear()
    with (
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),
        torch._inductor.config.patch({"cpp.vec_isa_ok": False}),  # probing takes a minute
    ):
        yield
    winners.clear()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs after all passes. On a CPU they run as they are, with no C++ to wait for."""
    seen, inner = Graphs(), backend.compile_inner

    def compile_inner(module, inputs, **kwargs):
        if torch.cuda.is_available():
            compiled = inner(module, inputs, **kwargs)
        else:
            run_post_grad_passes(module, inputs, kwargs.get("is_inference", False))

            def compiled(arguments):
                return torch.fx.Interpreter(module).boxed_run(arguments)

            compiled._boxed_call = True
        seen.append(module)
        return compiled

    monkeypatch.setattr(backend, "compile_inner", compile_inner)
    # The check watches a graph's first call, which then does not take the path of later ones.
    with torch._functorch.config.patch(enable_autograd_cache=False, check_custom_op_aliasing=False):
        yield seen
