"""How the types that identify stored results are read from JSON, and written to it."""

import dataclasses
from typing import Any, ClassVar


class Stored:
    """The base of a dataclass whose JSON decides a key or a digest, such as a site.

    Reading refuses an unknown field, which would otherwise give one problem the key of another.
    Writing leaves out a field that is at its default and is not among `FORMAT_1_FIELDS`. So a new
    field with a default changes no snapshot's digest, and older daemons still read what does not
    use it.
    """

    FORMAT_1_FIELDS: ClassVar[str] = ""  # the fields with defaults that are always written
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        schema = handler(source)
        defaults = {
            field.name: field.default
            for field in dataclasses.fields(source)
            if field.default is not dataclasses.MISSING
            and field.name not in cls.FORMAT_1_FIELDS.split()
        }

        def write(value: Any, write_all: Any) -> dict[str, Any]:
            unused = {name for name, usual in defaults.items() if getattr(value, name) == usual}
            return {name: item for name, item in write_all(value).items() if name not in unused}

        if defaults:
            writer = {"type": "function-wrap", "function": write}
            handler.resolve_ref_schema(schema)["serialization"] = writer
        return schema
