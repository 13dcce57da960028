"""Notices a function that changes the Python objects which it can reach."""

import functools
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

MAX_OBJECTS, MAX_ITEMS = 256, 64  # that are looked into, nearest first; and from each

_OPAQUE = (ModuleType, type, Tensor, random.Random)
_SEQUENCES = (list, tuple, deque)


class Surroundings:
    """A snapshot of the objects that a function can reach through names, items and attributes."""

    def __init__(self, function: Any) -> None:
        self._held: list[tuple[str, Any, list[tuple[str, Any]]]] = []
        self.values: list[Any] = []  # all that was reached
        waiting, seen = deque([("", function)]), set()
        while waiting and len(self._held) < MAX_OBJECTS:
            name, value = waiting.popleft()
            self.values.append(value)
            if id(value) not in seen and (parts := _parts(name, value)) is not None:
                seen.add(id(value))
                self._held.append((name, value, parts))
                waiting.extend(parts)
        self.values += _shared_attributes(self.values)

    def changed(self) -> str | None:
        """The name of something that has changed since the snapshot, or `None`."""
        for name, value, parts in self._held:
            now = _parts(name, value) or []
            for old, new in itertools.zip_longest(parts, now):
                if old is None or new is None or not _same(old[1], new[1]):
                    return str((new or old)[0])
        return None


def _shared_attributes(reached: list[Any]) -> list[Any]:
    """The attributes of the modules and classes behind these objects that their code names."""
    names = {name for f in reached if type(f) is FunctionType for name in f.__code__.co_names}
    owners: dict[int, Any] = {}
    for value in reached:
        own = value if issubclass(type(value), (type, ModuleType)) else type(value)
        owners |= {id(each): each for each in (own.__mro__ if isinstance(own, type) else [own])}
    return [vars(owner)[name] for owner in owners.values() for name in names & vars(owner).keys()]


def _same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and type(old) in (int, float, str):
        return old is new or bool(old == new)
    return old is new


def _parts(name: str, value: Any) -> list[tuple[str, Any]] | None:
    """The named objects that a value holds, or `None` if it is not looked into."""
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return None
    if kind is FunctionType:
        return list(_names(value))
    if kind is MethodType:
        return [("self", value.__self__), (name, value.__func__)]
    if kind is functools.partial:
        given = [("an argument", argument) for argument in value.args]
        return [(name, value.func), *given, *value.keywords.items()]
    if issubclass(kind, set):
        return [(name, len(value))]
    if issubclass(kind, (dict, *_SEQUENCES)):
        items = dict.values(value) if issubclass(kind, dict) else value
        last = list(itertools.islice(reversed(items), MAX_ITEMS))
        return [(name, item) for item in (len(value), *last)]
    try:
        attributes = list(object.__getattribute__(value, "__dict__").items())
    except AttributeError:
        return None
    return [(f"{name or 'self'}.{key}", item) for key, item in attributes[-MAX_ITEMS:]]


def _names(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure's cells, globals and defaults that a user's function names."""
    if str(function.__module__).partition(".")[0] in ("torch", "gemmtune"):
        return
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not bound yet
            yield name, None
    scope = function.__globals__
    yield from ((name, scope[name]) for name in code.co_names if name in scope)
    if "random" in code.co_names and "numpy.random" in sys.modules:  # as in `np.random.rand()`
        yield "numpy.random", sys.modules["numpy.random"]
    yield from (("a default argument", value) for value in function.__defaults__ or ())
