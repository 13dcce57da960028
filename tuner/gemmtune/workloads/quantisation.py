"""Reads how weights are scaled: from a config's `quantization_config`, or as a problem says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.scaling import MXFP4, ScaleDtype, Scaling, ValueDtype
from gemmtune.workloads.fields import folded, shown, whole, with_folded_keys
from gemmtune.workloads.files import naming

LEAST_DEPTH = 32  # of a block, along K

# A daemon matches a client's patterns, so these bound how long that can take.
_MAX_GROUPS = 8
_MAX_PATTERNS = 128
_MAX_REPEATS = 3
_MAX_BRANCHES = 8
_MAX_LENGTH = 200

_LITERAL = re.compile(r"[\w.-]*")
_WORDS = {"token": "1x*", "channel": "1x*", "tensor": "*x*", "mxfp4": "1x32/mxfp4"}
_FORMATS: dict[str, tuple[ScaleDtype, ValueDtype]] = {
    "": ("float32", "float8_e4m3fn"),
    "e8m0": ("float8_e8m0fnu", "float8_e4m3fn"),
    "mxfp4": ("float8_e8m0fnu", "float4_e2m1fn_x2"),
}


@dataclass(frozen=True)
class Modules:
    """The modules that a list names: each of `names` with all inside it, or by a pattern."""

    names: frozenset[str]
    patterns: tuple[re.Pattern[str], ...]

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        ends = {".".join(cut) for i in range(len(parts)) for cut in (parts[: i + 1], parts[i:])}
        return bool(ends & self.names) or any(pattern.match(module) for pattern in self.patterns)


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's method, its scalings with their modules, and the modules that it leaves out.

    A scaling with `None` for its modules is that of all the others.
    """

    method: str
    scalings: tuple[tuple[Scaling, Modules | None], ...]
    skipped: Modules

    def scaling_of(self, module: str, routed: bool = False) -> Scaling | None:
        """The scaling of a module's weights. A checkpoint names `routed` experts one by one."""
        names = [module, *(f"{module}.0.{last}" for last in ("down_proj", "w2") if routed)]
        if any(name in self.skipped for name in names):
            return None
        for scaling, targets in sorted(self.scalings, key=lambda it: it[1] is None):
            if targets is None or any(name in targets for name in names):
                return scaling
        return None


def read_quantisation(stated: object, expert_dtype: object = None) -> Quantisation:
    """Read a `quantization_config`, or raise `UnsupportedError` with the format that it states."""
    if not isinstance(stated, dict):
        raise InputError(f"quantization_config is {shown(stated)}: give keys such as quant_method")
    config = with_folded_keys(stated)
    method = folded(config.get("quant_method", ""))
    if method == "fp8":
        scaling = _block_fp8(config, folded(config.get("expert_dtype", expert_dtype or "fp8")))
        skipped = config.get("modules_to_not_convert", config.get("ignored_layers", []))
        return Quantisation(method, ((scaling, None),), _modules(skipped, marked=False))
    if method == "mxfp4":  # which only the routed experts are in
        experts, skipped = Modules(frozenset({"experts"}), ()), config.get("modules_to_not_convert")
        return Quantisation(method, ((MXFP4, experts),), _modules(skipped or [], marked=False))
    if method != "compressed_tensors":
        raise UnsupportedError(f"the quant_method {shown(config.get('quant_method'))}")
    groups = _mapping(config, "config_groups")
    if not 1 <= len(groups) <= _MAX_GROUPS:
        raise UnsupportedError(f"{len(groups)} config_groups")
    scalings = tuple(_group(_mapping(groups, name)) for name in groups)
    return Quantisation(method, scalings, _modules(config.get("ignore", []), marked=True))


def read_scaling(value: object, name: str) -> Scaling:
    """Read a scaling as a problem states it: `128x128`, `1x*`, `1x32/e8m0`, a list or a word."""
    text = str(value)
    if isinstance(value, list):
        text = "x".join(size if size == "*" else str(whole(size, name)) for size in value)
    word, slash, suffix = folded(text).replace("_", "").partition("/")
    block, _, dtype = (_WORDS.get(word.removeprefix("per"), word) + slash + suffix).partition("/")
    sizes = re.fullmatch(r"(\d{1,10}|\*)[x\u00d7,](\d{1,10}|\*)", block)
    if not sizes or dtype not in _FORMATS:
        raise InputError(
            f"{name} is {shown(value)}: give a block like 128x128 or 1x32/e8m0, with * for a whole "
            f"axis, or one of {', '.join(_WORDS)}"
        )
    outer, depth = (WHOLE if size == "*" else int(size) for size in sizes.groups())
    with naming(name):
        return Scaling(outer, depth, *_FORMATS[dtype])


def _block_fp8(config: dict[str, Any], expert_dtype: str) -> Scaling:
    for key, value, taken in (
        ("expert_dtype", expert_dtype, "fp8"),
        ("fmt", config.get("fmt", "e4m3"), "e4m3"),
        ("activation_scheme", config.get("activation_scheme", "dynamic"), "dynamic"),
    ):
        if folded(value) != taken:
            raise UnsupportedError(f"the {key} {shown(value)}")
    is_exponent = folded(config.get("scale_fmt")) == "ue8m0"
    dtype: ScaleDtype = "float8_e8m0fnu" if is_exponent else "float32"
    if "weight_block_size" not in config:
        return Scaling(WHOLE, WHOLE)
    return _blocks(config["weight_block_size"], "weight_block_size", dtype)


def _group(group: dict[str, Any]) -> tuple[Scaling, Modules | None]:
    """The scaling and the modules of one of compressed-tensors' `config_groups`."""
    weights, inputs = _mapping(group, "weights"), _mapping(group, "input_activations")
    kind, bits = folded(weights.get("type", "int")), whole(weights.get("num_bits", 8), "num_bits")
    if (kind, bits) != ("float", 8):
        raise UnsupportedError(f"{bits}-bit weights of the type {shown(kind)}")
    if folded(inputs.get("dynamic")) != "true":
        raise UnsupportedError("FP8 weights without dynamic FP8 activations")
    strategy = folded(weights.get("strategy", "tensor"))
    if strategy == "block":
        scaling = _blocks(weights.get("block_structure"), "block_structure")
    elif strategy in ("channel", "tensor"):
        scaling = Scaling(1 if strategy == "channel" else WHOLE, WHOLE)
    else:
        raise UnsupportedError(f"FP8 weights with the strategy {shown(strategy)}")
    targets = _modules(group.get("targets", ["Linear"]), marked=True)
    return scaling, None if "Linear" in targets.names else targets


def _mapping(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key, {})
    if not isinstance(value, dict):
        raise UnsupportedError(f"{shown(value)} under {shown(key)}")
    return with_folded_keys(value)


def _blocks(value: object, name: str, dtype: ScaleDtype = "float32") -> Scaling:
    sizes = value.split("x") if isinstance(value, str) else value
    if not isinstance(sizes, Sequence) or len(sizes) != 2:
        raise InputError(f"{name} is {shown(value)}: give two sizes, like [128, 128]")
    outer, depth = (whole(size, name) for size in sizes)
    if outer & (outer - 1) or depth & (depth - 1) or depth < LEAST_DEPTH:
        raise UnsupportedError(f"blocks of {outer} x {depth}")
    return Scaling(outer, depth, dtype)


def _modules(entries: object, marked: bool) -> Modules:
    """Read a list of modules. If patterns are `marked`, they start with `re:`."""
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"quantization_config lists {shown(entries)}: give a list of modules")
    names = {entry for entry in entries if _LITERAL.fullmatch(entry)}
    texts = [entry for entry in dict.fromkeys(entries) if entry not in names]
    if len(texts) > _MAX_PATTERNS:
        raise InputError(f"quantization_config has {len(texts)} patterns: give fewer")
    patterns = (_pattern(text, marked) for text in texts if not marked or text.startswith("re:"))
    return Modules(frozenset(name.rstrip(".") for name in names), tuple(patterns))


def _pattern(text: str, marked: bool) -> re.Pattern[str]:
    """Compile a pattern that is simple enough to match quickly."""
    repeats = len(re.findall(r"[*+{]|(?<!\()\?", text))
    is_simple = repeats <= _MAX_REPEATS and text.count("|") <= _MAX_BRANCHES
    try:
        if is_simple and len(text) <= _MAX_LENGTH and not re.search(r"\)[*+{]", text):
            if marked:
                return re.compile(text.removeprefix("re:"))
            return re.compile(rf"(?:{'.' * text.startswith('*')}{text})(?:(?<=\.)|\.|$)")
    except re.error:
        pass
    raise InputError(
        f"quantization_config's pattern {shown(text)} is malformed or too intricate: list the "
        "modules, or give --dtype to plan 16-bit weights"
    )
