"""Element types, by the names that torch gives them."""

from typing import Literal

InputDtype = Literal["bfloat16", "float16", "float32"]
Dtype = Literal["bfloat16", "float16", "float32", "bool"]

ITEM_BYTES: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1}
