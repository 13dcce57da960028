"""Which of its arguments a kernel may load from and store to, read from its source.

It follows pointers through assignments and calls, whatever the branch, and so errs towards more.
A call that it cannot follow may read and write all its arguments.
"""

import ast
import builtins
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from gemmtune.kernels.user.source import (
    is_constexpr,
    is_jitted,
    package_of,
    python_function,
    scope_of,
    syntax_of,
)

_LOADS = ("load", "gather", "load_tensor_descriptor")
_STORES = ("store", "scatter", "store_tensor_descriptor")
# Parts of the names of functions that may do anything to a pointer.
_OPAQUE = ("store", "scatter", "atomic", "copy", "asm", "extern")
_PROPERTIES = ("dtype", "type", "shape", "block_shape")

_Keywords = dict[str | None, set[str]]  # what each named argument may point into


@dataclass
class Access:
    """The parameters that a function may read, may write, and may return a pointer into.

    `addresses` has, for each store, the parameters that its address is made from.
    """

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)
    addresses: set[frozenset[str]] = field(default_factory=set)


def access_of(kernel: Any, known: dict[FunctionType, Access] | None = None) -> Access:
    """What a jitted function may do to its parameters. `known` has the functions seen so far."""
    known = {} if known is None else known
    function = python_function(kernel)
    assert function is not None
    if function not in known:
        names = _parameters(function)
        known[function] = Access(set(names), set(names), set(names))  # if it recurses, or is unread
        if definitions := syntax_of(kernel):
            known[function] = _Flow(function, known).through(definitions[0])
    return known[function]


def _parameters(function: FunctionType) -> list[str]:
    spec = inspect.getfullargspec(function)
    return [*spec.args, *spec.kwonlyargs, *filter(None, [spec.varargs])]


def _methods(name: str, kind: Any) -> list[Any]:
    """The attributes with this name, of a class and of all that derive from it."""
    own = [vars(kind)[name]] if name in vars(kind) else []
    return own + [method for child in kind.__subclasses__() for method in _methods(name, child)]


def _is_users(callee: Any) -> bool:
    function = python_function(callee)
    return function is not None and package_of(function) != "triton"


class _Flow:
    """Tracks the parameters that each variable of one function may point into."""

    def __init__(self, function: FunctionType, known: dict[FunctionType, Access]) -> None:
        self._scope, self._known, self._access = scope_of(function), known, Access()
        self._points = {name: {name} for name in _parameters(function)}

    def through(self, definition: ast.AST) -> Access:
        """Visit the function's body until nothing more is learnt, and return its accesses."""
        before = -1
        while before < (before := sum(map(len, self._points.values()))):
            self._access = Access()  # an earlier visit knew only a part of each address
            for node in ast.walk(definition):
                self._visit(node)
        return self._access

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, node.value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                self._assign(node.target, node.value)
            case ast.For() | ast.comprehension():
                self._assign(node.target, node.iter)
            case ast.Return():
                self._access.returned |= self._of(node.value)
            case ast.Call():
                self._of(node)

    def _assign(self, target: ast.expr, value: ast.expr | None) -> None:
        """Note that the target's variables may point wherever the value does."""
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            if len(target.elts) == len(value.elts):
                for part, item in zip(target.elts, value.elts, strict=True):
                    self._assign(part, item)
                return
            value = ast.List(value.elts)
        sources = self._of(value)
        for node in ast.walk(target):
            if isinstance(node, ast.Name):
                self._points.setdefault(node.id, set()).update(sources)

    def _of(self, node: ast.AST | None) -> set[str]:
        """The parameters that an expression may point into."""
        if node is None or (isinstance(node, ast.Attribute) and node.attr in _PROPERTIES):
            return set()
        if isinstance(node, ast.Name):
            return set(self._points.get(node.id, ()))
        if isinstance(node, ast.Call):
            return self._call(node)
        sources = set().union(*map(self._of, ast.iter_child_nodes(node)))
        return set() if isinstance(node, ast.Compare) else sources

    def _call(self, node: ast.Call) -> set[str]:
        """Note a call's loads and stores, and return what its result may point into."""
        receiver = self._of(node.func)
        positional = [self._of(argument) for argument in node.args]
        keywords = {keyword.arg: self._of(keyword.value) for keyword in node.keywords}
        spread = any(isinstance(argument, ast.Starred) for argument in node.args)
        callees, is_method = self._callees(node.func)
        result: set[str] = set()
        for callee in callees or [None]:
            if is_jitted(callee) and _is_users(callee) and not spread:
                result |= self._enter(callee, [receiver] * is_method + positional, keywords)
                continue
            name = getattr(node.func, "attr", "") if is_method else getattr(callee, "__name__", "")
            is_known = callee is not None and not _is_users(callee)
            result |= self._apply(name if is_known else "extern", receiver, positional, keywords)
        return result

    def _apply(
        self, name: str, receiver: set[str], positional: list[set[str]], keywords: _Keywords
    ) -> set[str]:
        """Note what a function may do whose source is not read, going by its name."""
        access, everything = self._access, receiver.union(*positional, *keywords.values())
        if name in (*_LOADS, *_STORES) or name.startswith("atomic_"):
            first = positional[0] if positional else keywords.get("pointer", everything)
            pointer = receiver or first
            access.read |= set() if name in _STORES else pointer
            if name not in _LOADS:
                access.written |= pointer
                access.addresses.add(frozenset(pointer))
            return set()
        if any(part in name for part in _OPAQUE):
            access.read |= everything
            access.written |= everything
        return everything

    def _enter(self, callee: Any, positional: list[set[str]], keywords: _Keywords) -> set[str]:
        """Apply a jitted function's accesses to its arguments."""
        inner, spec = access_of(callee, self._known), inspect.getfullargspec(callee.fn)
        rest = {spec.varargs: set().union(*positional[len(spec.args) :])}
        bound = dict(zip(spec.args, positional, strict=False)) | rest | keywords

        def outer(names: Iterable[str]) -> set[str]:
            return set().union(*(bound.get(name, ()) for name in names))

        self._access.read |= outer(inner.read)
        self._access.written |= outer(inner.written)
        self._access.addresses |= {frozenset(outer(names)) for names in inner.addresses}
        return outer(inner.returned)

    def _callees(self, node: ast.expr) -> tuple[list[Any], bool]:
        """What a call may run, or nothing if that is unknown, and whether it calls a method.

        Types are not tracked, so a method may be that of any of Triton's values or aggregates.
        """
        from triton.language.core import base_value

        if (callee := self._resolve(node)) is not None:
            return [callee], False
        return _methods(node.attr, base_value) if isinstance(node, ast.Attribute) else [], True

    def _resolve(self, node: ast.expr) -> Any:
        """The global object that a name or a dotted name refers to, if any."""
        found: Any = None
        if isinstance(node, ast.Name) and node.id not in self._points:
            found = self._scope.get(node.id, vars(builtins).get(node.id))
        elif isinstance(node, ast.Attribute) and (owner := self._resolve(node.value)) is not None:
            found = getattr(owner, node.attr, None)
        return found.value if is_constexpr(found) else found
