"""A callable grid as formulas, so that a daemon can launch the kernel with no code from the job.

The grid is called with a stand-in for each setting, once for each way through its branches.
"""

from collections.abc import Callable, Collection
from typing import Any

from gemmtune.core.errors import UnsupportedError, first_line
from gemmtune.core.formula import MAX_CHARACTERS

MAX_BRANCHES = 6  # on one way through

Spell = Callable[[Any], str]  # a formula for a plain value


class _UndecidedError(BaseException):
    """The grid branches on this condition. The grid's own `except Exception` must not catch it."""


def _binary(symbol: str, reflected: bool = False) -> Callable[["_Term", Any], "_Term"]:
    """The method of `_Term` for a binary operator."""

    def apply(self: "_Term", other: Any) -> "_Term":
        texts = self.text, _text(other, self.spell)
        return self.derive(f"({texts[reflected]} {symbol} {texts[not reflected]})")

    return apply


class _Term:
    """A value that depends on a config's settings. It records arithmetic on it as a formula."""

    def __init__(self, text: str, spell: Spell, decided: dict[str, bool]) -> None:
        self.text, self.spell, self._decided = text, spell, decided

    def derive(self, text: str) -> "_Term":
        if len(text) > MAX_CHARACTERS:
            raise ValueError("its formula is too long")
        return _Term(text, self.spell, self._decided)

    def __bool__(self) -> bool:
        if self.text not in self._decided:
            raise _UndecidedError(self.text)
        return self._decided[self.text]

    def __neg__(self) -> "_Term":
        return self.derive(f"(-{self.text})")

    def __ceil__(self) -> "_Term":
        return self.derive(f"ceil({self.text})")

    def __floor__(self) -> "_Term":
        return self.derive(f"floor({self.text})")

    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", True)
    __mod__, __rmod__ = _binary("%"), _binary("%", True)
    __and__, __or__, __rshift__ = _binary("&"), _binary("|"), _binary(">>")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]


def trace_grid(
    grid: Any, arguments: dict[str, Any], settings: Collection[str], spell: Spell
) -> tuple[str, str, str]:
    """A formula for each axis of a grid.

    Raises `UnsupportedError` if formulas cannot express it.
    """

    def explore(decided: dict[str, bool]) -> list[str]:
        meta = arguments | {name: _Term(name, spell, decided) for name in settings}
        try:
            sizes = grid(meta) if callable(grid) else grid
        except _UndecidedError as branch:
            if len(decided) >= MAX_BRANCHES:
                raise ValueError("it has too many branches") from None
            (condition,) = branch.args
            yes, no = (explore(decided | {condition: way}) for way in (True, False))
            pairs = zip(yes, no, strict=True)
            return [a if a == b else f"({a} if {condition} else {b})" for a, b in pairs]
        return [_text(size, spell) for size in sizes] + ["1"] * (3 - len(sizes))

    try:
        x, y, z = explore({})
    except Exception as error:
        raise UnsupportedError(
            f"its grid is more than arithmetic on the config ({first_line(error, 120)})"
        ) from None
    return x, y, z


def _text(value: Any, spell: Spell) -> str:
    return value.text if isinstance(value, _Term) else f"({spell(value)})"
