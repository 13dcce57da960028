"""JSON forms of the core types, and the lookup messages that jobs exchange with the daemon."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target

MAX_QUERIES = 4096

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """A site, and the row count that it is about to run at."""

    site: Site
    rows: Annotated[int, Field(ge=0, le=MAX_SIZE)]


@dataclass(frozen=True)
class LookupRequest:
    """The body of `POST /v1/lookup`. With `queue`, each miss is queued for tuning, once."""

    target: Target
    queries: Annotated[tuple[Query, ...], Field(max_length=MAX_QUERIES)]
    queue: bool = True


@dataclass(frozen=True)
class Entry:
    """The winner of one bucket."""

    bucket: int
    candidate: Candidate
    time_us: float


@dataclass(frozen=True)
class Answer:
    """Every winner of the site that holds on the client's target, by rising bucket.

    `hit` says whether the queried bucket is among them. If not, `reason` says why, and `job` is
    the job that will tune it, if there is one.
    """

    hit: bool
    winners: tuple[Entry, ...] = ()
    reason: str | None = None
    job: int | None = None


@dataclass(frozen=True)
class LookupResponse:
    """One answer for each query, in order."""

    answers: tuple[Answer, ...]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_data(value: object) -> Any:
    """A dataclass as plain dictionaries, lists, strings and numbers."""
    return _adapter(type(value)).dump_python(value, mode="json")


def from_data(kind: type[T], data: Any) -> T:
    """The inverse of `to_data`. Raises `InputError`, naming the field, if `data` does not fit."""
    try:
        return _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(describe_invalid(error.errors()[0])) from None


def describe_invalid(detail: Any) -> str:
    """One of pydantic's error details as one line."""
    path = ".".join(str(part) for part in detail["loc"])
    message = detail["msg"].removeprefix("Value error, ")
    return f"{path}: {message}" if path else message
