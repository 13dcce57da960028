"""The sites of a `torch.export` program: what the backend would make of it, with nothing run."""

import logging
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from gemmtune.compile.post_grad import visiting, with_pass
from gemmtune.compile.sites import SiteUse
from gemmtune.compile.sizes import Sizes
from gemmtune.core.errors import InputError, first_line
from gemmtune.core.wire import Observation
from gemmtune.torch_compat.compile import run_inductor, run_post_grad_passes, tracing_only, value_of


def load_program(path: Path) -> ExportedProgram:
    """Read a file that `torch.export.save` wrote. Like `torch.export.load`, this may unpickle."""
    if not path.is_file():
        raise InputError(f"{path} is not a file: give one that torch.export.save wrote")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a program: write it with torch.export.save")
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it logs a traceback before it raises
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")  # none is written
            return torch.export.load(path)
    except Exception as error:
        cause = first_line(error)
        raise InputError(
            f"torch.export.load cannot read {path} ({cause}): export it again"
        ) from None
    finally:
        log.disabled = was_disabled


def sites_of(program: ExportedProgram, backward: bool) -> list[Observation]:
    """The program's sites, each with its solved row count.

    With `backward` they are those of training, where a forward GEMM also stores what the gradients
    need.
    """
    module, uses = program.graph_module, list[SiteUse]()
    sizes = Sizes(module)

    def trace_only(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        with visiting(graph, sizes, uses.extend):
            run_post_grad_passes(graph, inputs, kwargs.get("is_inference", False))
        return torch.fx.Interpreter(graph).run

    inputs = _inputs(program, backward)
    if backward and not any(getattr(value, "requires_grad", False) for value in inputs):
        logging.getLogger("gemmtune").warning(
            "gemmtune: --backward adds no site, since nothing in the program needs a gradient: "
            "export it with parameters that require one"
        )
    try:
        with torch.set_grad_enabled(backward), tracing_only(inputs):
            run_inductor(module, inputs, with_pass({}, all_dynamic=False), trace_only)
    except Exception as error:
        raise InputError(f"Inductor cannot trace the program: {first_line(error)}") from None
    solved = sizes.solve([use.rows for use in uses])
    if not (known := dict.fromkeys((use.site, use.rows) for use in uses if use.rows in solved)):
        raise InputError("the program has no GEMM that gemmtune takes, at a size that it can solve")
    return [Observation(site, solved=solved[rows]) for site, rows in known]


def _inputs(program: ExportedProgram, backward: bool) -> list[Any]:
    """The program's fake inputs, with its parameters' need of gradients restored for training."""
    values = [value_of(node) for node in program.graph.find_nodes(op="placeholder")]
    for value, spec in zip(values, program.graph_signature.input_specs, strict=True):
        if backward and spec.kind == InputKind.PARAMETER:
            value.requires_grad_(program.state_dict[str(spec.target)].requires_grad)
    return values
