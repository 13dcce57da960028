"""Reads a source (a model, a config, a problem file or a record of sites) and plans its tasks."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Task
from gemmtune.workloads.configs import config_weights, planned
from gemmtune.workloads.fields import folded, shown
from gemmtune.workloads.files import DOCUMENT_SUFFIXES, naming, parse_document, read_text
from gemmtune.workloads.hf_config import is_config
from gemmtune.workloads.models import BUILT_IN, IN_MXFP4, Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.problem_files import problem_tasks, read_statements, solve_statements
from gemmtune.workloads.site_files import is_site_list, site_tasks
from gemmtune.workloads.sizes import Solution
from gemmtune.workloads.transformer import as_published
from gemmtune.workloads.weights import read_weights

__all__ = ["PlanOptions", "plan", "read_source", "solve"]

MAX_SOURCE_BYTES = 2 << 20

_MODELS = {folded(name): model for name, model in BUILT_IN.items()}


def read_source(source: str) -> Any:
    """Read a source as JSON data: a built-in model's name, a file, or a folder's `config.json`."""
    if folded(source) in _MODELS:
        return _built_in(source).name
    path = Path(os.path.expanduser(source))
    if not source.strip() or not (
        os.path.lexists(path) or path.suffix.lower() in DOCUMENT_SUFFIXES
    ):
        raise InputError(
            f"{shown(source)} is an unknown model, and no file or folder: give the path of a "
            f"config.json or a problem file, or one of {', '.join(BUILT_IN)}"
        )
    if os.path.isdir(path):
        path = path.absolute() / "config.json"
    with naming(path):
        document = parse_document(read_text(path, MAX_SOURCE_BYTES), path.suffix)
        if not isinstance(document, dict | list):
            raise InputError(
                f"it holds {shown(document)}: give a model config or problems, and name TOML .toml"
            )
    return document


def plan(document: Any, options: PlanOptions | None = None) -> list[Task]:
    """The distinct tasks of a document from `read_source`. No file is opened."""
    options = options or PlanOptions()
    if is_site_list(document):
        return site_tasks(document, options)
    if isinstance(document, dict) and is_config(document):
        return planned(*config_weights(document, options), options)
    if isinstance(document, str):
        return _built_in_tasks(_built_in(document), options)
    if weights := read_weights(document):
        return planned(weights, [], options)
    return list(dict.fromkeys(problem_tasks(read_statements(document), options)))


def solve(document: Any) -> list[tuple[str, Solution]]:
    """The name and the solved sizes of each problem in a document."""
    if isinstance(document, str) or (isinstance(document, dict) and is_config(document)):
        raise InputError("a model has no sizes to solve: give a problem file, or use gemmtune plan")
    if is_site_list(document):
        raise InputError("a record's sizes are solved already: gemmtune plan lists them")
    return list(solve_statements(read_statements(document)))


def _built_in_tasks(model: Model, options: PlanOptions) -> list[Task]:
    """A name does not say which checkpoint runs, so it covers 16 bits and the published format."""
    tasks = planned(model, [], options)
    if model.name in IN_MXFP4 and not options.dtype:
        tasks += planned(replace(as_published(model), name=f"{model.name}-mxfp4"), [], options)
    return tasks


def _built_in(name: str) -> Model:
    if folded(name) not in _MODELS:
        raise InputError(
            f"unknown model {shown(name)}: give the content of its config.json, or one of "
            + ", ".join(BUILT_IN)
        )
    return _MODELS[folded(name)]
