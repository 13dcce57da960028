"""Sources: built-in models, model configs and problem files."""

from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Task
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import BUILT_IN
from gemmtune.workloads.options import PlanOptions

__all__ = ["PlanOptions", "plan", "read_load_file", "read_source"]


def read_source(source: str) -> Any:
    """A built-in model's name as it is, or the JSON-able content of a file."""
    import json

    return source if source in BUILT_IN else json.load(open(source))


def read_load_file(path: Any) -> list[list[float]]:
    """Recorded tokens per expert, one list a record, as `PlanOptions.loads` takes them."""
    import json

    return json.load(open(path))


def plan(document: Any, options: PlanOptions | None = None) -> list[Task]:
    """The tasks of a document. No file is opened."""
    if not isinstance(document, str) or document not in BUILT_IN:
        raise InputError(f"unknown model: use one of {', '.join(BUILT_IN)}")
    return list(model_tasks(BUILT_IN[document], options or PlanOptions()))
