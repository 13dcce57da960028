"""Instructions that only compute. A register is 32 lanes of uint64, holding its value's bits."""

import operator

import numpy as np
import torch

_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16}
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "popc": lambda x: np.array([int(lane).bit_count() for lane in x]),
    "bfind": lambda x: np.array([int(lane).bit_length() - 1 for lane in x]),
    "rem": np.fmod,
    "mov": lambda x: x,
    "cvta": lambda x: x,
}


def decode(bits, kind):
    if kind == "f32":
        return bits.astype(np.uint32).view(np.float32)
    if kind in _FLOATS:
        return torch.from_numpy(bits.astype(np.int16)).view(_FLOATS[kind]).float().numpy()
    if kind in _FP8:
        return torch.from_numpy(bits.astype(np.uint8)).view(_FP8[kind]).float().numpy()
    if kind == "pred":
        return bits != 0
    return bits.astype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


def encode(value, kind):
    if kind == "f32":
        return value.astype(np.float32).view(np.uint32).astype(np.uint64)
    if kind in _FLOATS:
        value, kind = torch.tensor(value).to(_FLOATS[kind]).view(torch.int16).numpy(), "b16"
    if kind in _FP8:
        largest = torch.finfo(_FP8[kind]).max
        value = torch.tensor(value).clamp(-largest, largest).to(_FP8[kind])
        value, kind = value.view(torch.uint8).numpy(), "b8"
    return value.astype(bool if kind == "pred" else f"u{int(kind[1:]) // 8}").astype(np.uint64)


def _convert(parts, sources):
    to, source = parts[-2:]
    if source[:-2] in _FP8:
        pair = (sources[0] >> np.uint64(shift) for shift in (8, 0))
        sources, source = [bits.astype(np.uint8) for bits in pair], source[:-2]
    values = [decode(bits, source) for bits in sources]
    for mode, rounding in (
        ("rmi", np.floor),
        ("rpi", np.ceil),
        ("rni", np.rint),
        ("rzi", np.trunc),
    ):
        values = [rounding(value) for value in values] if mode in parts else values
    if not to.endswith("x2"):
        return encode(values[0], to)
    high, low = (encode(value, to[:-2]) for value in values)
    return high << np.uint64(8 if to[:-2] in _FP8 else 16) | low


def _compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    return np.where(unordered, how.endswith("u"), _COMPARISONS[how[:2]](a, b))


def _permute(a, b, selector):
    both, result = a | b << np.uint64(32), np.uint64(0)
    for i in range(4):
        digit = selector >> np.uint64(4 * i)
        byte = both >> np.uint64(8) * (digit & np.uint64(7)) & np.uint64(255)
        byte = np.where(digit & np.uint64(8), (byte >> np.uint64(7)) * np.uint64(255), byte)
        result = result | byte << np.uint64(8 * i)
    return result


def compute(parts, sources):
    op, kind = parts[0], parts[-1]
    if op == "cvt":
        return _convert(parts, sources)
    if op == "selp":
        return np.where(sources[2] != 0, sources[0], sources[1])
    if op == "prmt":
        return _permute(*sources)
    if kind == "bf16x2":
        halves = [[bits >> np.uint64(shift) for bits in sources] for shift in (0, 16)]
        low, high = (compute((*parts[:-1], "bf16"), half) for half in halves)
        return high << np.uint64(16) | low
    values = [decode(bits, kind) for bits in sources]
    if op == "setp":
        return encode(_compare(parts[1], *values), "pred")
    if "wide" in parts:
        kind = f"{kind[0]}{2 * int(kind[1:])}"
        values = [v.astype(np.int64) for v in values[:2]] + [
            s.astype(np.int64) for s in sources[2:]
        ]
    if "hi" in parts:
        high = values[0].astype(object) * values[1].astype(object) >> int(kind[1:])
        return encode(high.astype(values[0].dtype), kind)
    if op in ("shl", "shr"):
        shift = np.left_shift if op == "shl" else np.right_shift
        return encode(shift(values[0], sources[1].astype(np.uint8).astype(values[0].dtype)), kind)
    if op == "bfe":
        return encode(values[0] >> values[1] & (1 << values[2]) - 1, kind)
    if op == "div":
        a, b = values
        return encode(a / b if kind == "f32" else (a - np.fmod(a, b)) // b, kind)
    function = getattr(np, f"{op}imum") if "NaN" in parts else _ELEMENTWISE[op]
    result = function(*values)
    return encode(np.maximum(result, 0) if "relu" in parts else result, kind)
