"""Reads the arrays that serving engines dump, and counts the expert ids in them."""

import base64
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.errors import InputError, first_line
from gemmtune.core.problem import MAX_GROUPS
from gemmtune.workloads.fields import shown
from gemmtune.workloads.files import read_bytes, too_deep

DUMP_SUFFIXES = (".pt", ".pth", ".npy", ".npz")
MAX_DUMP_BYTES = 256 << 20
MAX_DUMP_VALUES = 1 << 26

_VALUES_PER_OBJECT = 16  # a Python object takes longer to visit than an array's element
_MAX_TOP_K, _MAX_EXPERTS = 32, 2048  # beyond these, an array with no name holds counts
_MAX_LAYERS = 256
_SURE_REPEATS = 20  # if chance gives this many repeats, it gives none with odds of e^-20


class Block(NamedTuple):
    """Counts [records, experts]. If they come `from_ids`, the last experts may be absent."""

    counts: NDArray[Any]
    from_ids: bool = False


def read_dump(path: Path) -> Any:
    """The arrays of a dump, in the dictionaries and lists that held them. No code in it is run."""
    file = io.BytesIO(read_bytes(path, MAX_DUMP_BYTES))
    try:
        if file.getvalue().startswith(b"PK"):
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if unpacked > MAX_DUMP_BYTES:
                raise InputError(f"it unpacks to over {MAX_DUMP_BYTES >> 20} MiB: record less")
            file.seek(0)
        if path.suffix.lower() in (".npy", ".npz"):
            loaded = np.load(file, allow_pickle=False)
            return _as_arrays(loaded if isinstance(loaded, np.ndarray) else dict(loaded))
        import torch

        return _as_arrays(torch.load(file, map_location="cpu", weights_only=True))
    except InputError:
        raise
    except RecursionError:
        raise too_deep() from None
    except Exception as error:  # the loaders raise a dozen kinds for a damaged file
        # Their own message for an object advises unpickling it.
        is_object = "pickle" in f"{type(error)} {error}".lower()
        cause = "it holds more than arrays" if is_object else first_line(error, 120)
        raise InputError(
            f"cannot read it ({cause}): save arrays of numbers with torch.save or numpy.save"
        ) from None


def completion_blocks(data: Any) -> Iterator[Block]:
    """The counts of each of vLLM's completions in JSON data, from its `routed_experts`."""
    if isinstance(data, dict) and isinstance(text := data.get("routed_experts"), str):
        try:
            ids = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
        except Exception:  # NumPy raises several kinds for a damaged array
            raise InputError(
                "routed_experts is not a .npy array in base64, as vLLM sends it: for SGLang, give "
                "the .pt of its expert distribution recorder"
            ) from None
        yield from [array_block(ids, "expert")] if ids.size else ()
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from completion_blocks(item)


def array_block(data: Any, role: str) -> Block:
    """The counts in an array. Its name gives it the `role` "count" or "expert" (ids), or none."""
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("the lists of expert ids differ in length: pad them with -1") from None
    if array.dtype.kind not in "iuf" or not array.size:
        raise InputError(f"an array holds {shown(array.ravel()[:2].tolist())}: give numbers")
    is_ids = role == "expert" or _holds_ids(array)
    if is_ids is None and role != "count":
        raise InputError(
            f"the array {list(array.shape)} may hold counts or each token's experts: name it, or "
            "its file, counts or expert_ids"
        )
    return Block(_counted_ids(array), True) if is_ids else Block(array.reshape(-1, array.shape[-1]))


def padded(blocks: list[Block]) -> list[NDArray[Any]]:
    """The blocks' counts. Those from ids get zeros for the experts that only other blocks name."""
    experts = max((block.counts.shape[1] for block in blocks), default=0)
    _check_values(experts * sum(len(block.counts) for block in blocks))
    return [
        np.pad(counts, ((0, 0), (0, experts - counts.shape[1]))) if from_ids else counts
        for counts, from_ids in blocks
    ]


def sampled_records(blocks: list[Block], most_counts: int) -> list[list[float]]:
    """The records that have tokens or, if they are too many, a seeded sample of them."""
    arrays = padded(blocks)
    if len({array.shape[1] for array in arrays}) != 1 or arrays[0].shape[1] > MAX_GROUPS:
        raise InputError(
            f"its arrays are {shown([list(array.shape) for array in arrays])}: give counts with "
            "the experts on the last axis, or name the array, or its file, expert_ids"
        )
    counts = np.concatenate([array[array.any(axis=1)] for array in arrays])
    kept = np.random.default_rng(0).permutation(len(counts))[: most_counts // counts.shape[1]]
    return list(counts[np.sort(kept)].tolist())


def _holds_ids(array: NDArray[Any]) -> bool | None:
    """Whether an array with no name holds each token's experts. `None` if it may hold counts too.

    A token never chooses an expert twice, and the counts of one step have one sum in each layer.
    """
    if array.dtype.kind not in "iu" or array.ndim < 2 or array.shape[-1] > _MAX_TOP_K:
        return False
    rows = array[array.max(axis=-1) > 0]  # dense layers are left at 0 or -1
    if _repeats(rows) or array.max() >= _MAX_EXPERTS or len(np.unique(rows.sum(axis=1))) < 2:
        return False
    # Columns taken from different rows show how often a value would repeat by chance.
    mixed = np.stack([np.roll(column, shift) for shift, column in enumerate(rows.T)], axis=1)
    return True if _repeats(mixed) >= _SURE_REPEATS else None


def _counted_ids(ids: NDArray[Any]) -> NDArray[np.int64]:
    """Counts [layers, experts] of ids [tokens], [tokens, k] or [tokens, layers, k], less any -1."""
    if ids.dtype.kind not in "iu" or ids.ndim > 3 or ids.min() < -1 or ids.max() >= MAX_GROUPS:
        raise InputError(
            f"expert ids must be whole numbers from -1 to {MAX_GROUPS - 1}, in the shape [tokens], "
            "[tokens, k] or [tokens, layers, k]"
        )
    layers = ids.swapaxes(0, 1) if ids.ndim == 3 else ids[None]
    if len(layers) > _MAX_LAYERS >= len(ids):
        layers = ids  # they were stacked as [layers, tokens, k]
    experts = int(ids.max()) + 1
    _check_values(len(layers) * max(experts, _VALUES_PER_OBJECT**2))
    counts = np.array([np.bincount(x[x >= 0].astype(np.int64), minlength=experts) for x in layers])
    if ids.ndim > 1 and ids.shape[-1] > 1:
        counts[~layers.any(axis=(1, 2))] = 0  # a dense layer, whose ids were never written
    return counts


def _repeats(rows: NDArray[Any]) -> int:
    ordered = np.sort(rows, axis=1)
    return int(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).sum())


def _as_arrays(data: Any) -> Any:
    """A copy with NumPy arrays for tensors. A pickle can repeat one object, so each use counts."""
    values = 0

    def convert(item: Any) -> Any:
        nonlocal values
        values += _VALUES_PER_OBJECT + math.prod(getattr(item, "shape", ()))
        _check_values(values)
        if isinstance(item, dict):
            return {str(key): convert(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [convert(value) for value in item]
        if hasattr(item, "detach"):
            item = (item.float() if item.is_floating_point() else item).detach().numpy()
        return item.item() if isinstance(item, np.ndarray) and not item.ndim else item

    return convert(data)


def _check_values(count: int) -> None:
    if count > MAX_DUMP_VALUES:
        raise InputError(f"it has over {MAX_DUMP_VALUES} values: record fewer steps")
