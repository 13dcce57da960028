"""Importing the modules that an operator has named or installed. No request can add to them."""

import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from pathlib import Path

from gemmtune.core import settings
from gemmtune.core.errors import InputError, first_line
from gemmtune.core.user_call import UserCall
from gemmtune.kernels.user.definition import Definition, defined, definition_for

ENTRY_POINTS = "gemmtune.kernels"


def any_to_load() -> bool:
    """Whether any module of kernels is named or installed."""
    return bool(settings.kernel_modules() or importlib.metadata.entry_points(group=ENTRY_POINTS))


def load() -> list[Definition]:
    """Import and return every kernel. A named module that fails raises; an installed one warns."""
    for name in settings.kernel_modules():
        _import(name)
    _import_installed()
    return defined()


def loaded_for(call: UserCall) -> Definition:
    """The kernel that serves a call. Raises `InputError` if none is loaded."""
    sources = [(definition.name, definition.source) for definition in load()]
    if (definition := definition_for(call)) is None:
        raise InputError(call.why_not_among(sources))
    return definition


@functools.cache
def _import(name: str) -> None:
    """Import a module by name or by path, once. Raises `InputError` if that fails."""
    try:
        if name.endswith(".py"):
            _import_file(Path(name))
        else:
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"cannot import the kernels in {name} ({cause})") from None


def _import_file(path: Path) -> None:
    """Import a file under its own name or, if another module has that, a free one."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


@functools.cache
def _import_installed() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            _import(entry.module)
        except InputError as error:
            logging.getLogger("gemmtune").warning("gemmtune: %s", error)
