"""A digest of a kernel and of all that it refers to.

Triton's own `cache_key` does not exist in the interpreter, and changes when a kernel moves down its
file. This one ignores comments, line numbers and the module's name.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_ABSENT = object()


def python_function(kernel: Any) -> FunctionType | None:
    """The function that a `triton.jit` object was made from, through any decorators around it."""
    while not isinstance(kernel, FunctionType | ModuleType) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if isinstance(kernel, FunctionType) else None


def is_jitted(value: Any) -> bool:
    return type(value).__module__.startswith("triton.") and python_function(value) is not None


def is_constexpr(value: Any) -> bool:
    return type(value).__module__.startswith("triton.") and type(value).__name__ == "constexpr"


def package_of(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def scope_of(function: FunctionType) -> dict[str, Any]:
    """The function's globals, and what it closes over."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    return scope


def syntax_of(value: Any) -> list[ast.FunctionDef | ast.Lambda]:
    """A function's definition: none if it has no source, and several if lambdas share a line."""
    function = python_function(value)
    assert function is not None
    code = function.__code__
    # The file may have been edited since, and `src` is what Triton compiles.
    kept = getattr(value, "src", None)
    text = kept or "".join(linecache.getlines(code.co_filename, function.__globals__))
    return [
        node
        for line, node in _definitions(text)
        if line == (1 if kept else code.co_firstlineno)
        and getattr(node, "name", "<lambda>") == code.co_name
    ]


def digest(kernel: Any, *others: Any) -> str:
    """A digest of these values and the code they refer to.

    Plain functions are followed only within the package of the one that refers to them.
    """
    seen: set[FunctionType] = set()
    words = [word for value in (kernel, *others) for word in _words(value, seen, None)]
    return hashlib.sha256("\n".join(words).encode(errors="replace")).hexdigest()[:12]


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> list[tuple[int, ast.FunctionDef | ast.Lambda]]:
    """Each function of a file, without its decorators, by the line that its code starts on."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return []
    found: list[tuple[int, ast.FunctionDef | ast.Lambda]] = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            found.append((min([node.lineno, *(part.lineno for part in node.decorator_list)]), node))
            node.decorator_list = []
        elif isinstance(node, ast.Lambda):
            found.append((node.lineno, node))
    return found


def _words(value: Any, seen: set[FunctionType], package: str | None) -> Iterator[str]:
    """The strings that stand for a value in a digest. Unknown kinds of value give none."""
    parts: list[Any] = []
    kind = type(value)
    if value is None or isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]"
        parts = list(value)
    elif isinstance(value, dict):
        parts = [list(value.items())]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, FunctionType):
        yield from _function_words(value, seen) if package in (None, package_of(value)) else ()
    elif kind.__name__ == "Heuristics" and is_jitted(value):
        parts, package = [value.values, value.fn], None
    elif is_jitted(value):
        options = getattr(value, "kwargs", vars(value))  # the interpreter keeps them apart
        parts = [[options.get(name) or None for name in _JIT_OPTIONS]]
        yield from _function_words(value, seen)
    elif is_constexpr(value):
        parts = [value.value]
    elif kind.__name__ == "dtype":
        yield str(value)
    elif inspect.isclass(value) and getattr(value, "__triton_aggregate__", False):
        parts = list(getattr(value, "hash_attrs", ()))
    for part in parts:
        yield from _words(part, seen, package)


def _function_words(value: Any, seen: set[FunctionType]) -> Iterator[str]:
    """The strings for a function's source, its defaults and the values that it names."""
    function = python_function(value)
    assert function is not None
    if function in seen or package_of(function) == "triton":  # its version is in the target
        return
    seen.add(function)
    yield from map(ast.unparse, syntax_of(value)) if syntax_of(value) else _bytecode(function)
    referred = _referred(function.__code__, scope_of(function))
    values = [function.__defaults__, *(referred[name] for name in sorted(referred))]
    yield from _words(values, seen, package_of(function))


def _bytecode(function: FunctionType) -> list[str]:
    code = function.__code__
    constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
    return [code.co_code.hex(), repr(constants), repr(code.co_names)]


def _referred(code: CodeType, scope: dict[str, Any], free: Any = None) -> dict[str, Any]:
    """The values that the code names, such as `helper` or `package.module.helper`."""
    free = code.co_freevars if free is None else free
    found: dict[str, Any] = {}
    path, value = "", _ABSENT
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free):
            path, value = step.argval, scope.get(step.argval, _ABSENT)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _is_namespace(value):
            path, value = f"{path}.{step.argval}", getattr(value, step.argval, _ABSENT)
        elif step.opname != "EXTENDED_ARG":
            value = _ABSENT
        if value is not _ABSENT:
            found[path] = value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found |= _referred(inner, scope, free)
    return found


def _is_namespace(value: Any) -> bool:
    """Whether a value is a module or a class whose attributes count in a digest."""
    # Triton's interpreter patches `tl` while it runs.
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in ("triton", "torch")
    return inspect.isclass(value)
