"""`mm` and `grouped_mm`."""

from typing import Any

from torch import Tensor

from gemmtune.runtime.call import run


def mm(a: Tensor, b: Tensor, epilogue: Any = None, *, kernel: str | None = None) -> Tensor:
    assert epilogue is None
    return run(a, b, None, "", (), (), kernel)[0]


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    epilogue: Any = None,
    *,
    kernel: str | None = None,
) -> Tensor:
    assert epilogue is None
    return run(a, b, offs, "", (), (), kernel)[0]
