"""Running one candidate against the reference, on the GPU if there is one."""

import random

import torch

from gemmtune.core.epilogue import POINTWISE, Capture, Epilogue, Node, Output
from gemmtune.core.problem import Load, Site, row_axis
from gemmtune.kernels.registry import all_kernels, describe_device
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands
from support.hopper.kernel import ModelledCuteKernel

ON_GPU = torch.cuda.is_available()
TORCH_DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
KERNELS = {kernel.name: kernel for kernel in all_kernels()}
if not ON_GPU and ModelledCuteKernel.name in KERNELS:
    KERNELS[ModelledCuteKernel.name] = ModelledCuteKernel()


def device():
    return describe_device(TORCH_DEVICE)


def site_of(form, majors="kk", *, m=72, n=136, k=200, groups=4, dtype="bfloat16", **options):
    sizes = {"m": m, "n": n, "k": k} | {row_axis(form, *majors): None}
    groups = 1 if form == "dense" else groups
    a_major, b_major = majors
    return Site(form, dtype, **sizes, groups=groups, a_major=a_major, b_major=b_major, **options)


def load_of(site, sizes, tail=0):
    return Load(sum(sizes) + tail, tuple(sizes) if site.ragged else ())


def covering(configs, most=None, seed=0):
    """Few configs that between them give every setting each of its values."""
    pool = random.Random(seed).sample(configs, len(configs))
    missing = {item for config in pool for item in config.items()}
    chosen = []
    while pool and (missing or not chosen) and len(chosen) != most:
        chosen.append(max(pool, key=lambda config: len(missing & set(config.items()))))
        missing -= set(chosen[-1].items())
    return chosen


def fault_of(kernel, site, config, load, operands=None):
    """What is wrong with the candidate's result, if anything is."""
    operands = operands or make_operands(site, load, TORCH_DEVICE)
    return Expected(site, operands, load).check(kernel.load(site, config, device()))


def _graph(steps, outputs, captures=(), scalars=0):
    """`steps` are (name, op, operand names or attributes)."""
    index, nodes = {}, []
    for name, op, rest in steps:
        attributes = rest if isinstance(rest, dict) else {"args": tuple(index[n] for n in rest)}
        index[name] = len(nodes)
        nodes.append(Node(op, **attributes))
    stored = tuple(Output(index[name], dtype) for name, dtype in outputs)
    return Epilogue(tuple(nodes), stored, tuple(Capture(*c) for c in captures), scalars)


# Every extent of captured tensor, a scalar, a comparison and two outputs.
BUSY_EPILOGUE = _graph(
    [
        ("acc", "acc", {}),
        ("bias", "capture", {"index": 0}),
        ("gain", "capture", {"index": 1}),
        ("residual", "capture", {"index": 2}),
        ("scale", "capture", {"index": 3}),
        ("keep", "capture", {"index": 4}),
        ("alpha", "scalar", {"index": 0}),
        ("biased", "add", ["acc", "bias"]),
        ("gained", "mul", ["biased", "gain"]),
        ("scaled", "mul", ["gained", "scale"]),
        ("squashed", "tanh", ["scaled"]),
        ("weighted", "mul", ["squashed", "alpha"]),
        ("chosen", "where", ["keep", "weighted", "residual"]),
    ],
    [("chosen", "bfloat16"), ("biased", "float16")],
    [
        ("bfloat16", "row"),
        ("float32", "column"),
        ("float16", "full"),
        ("float32", "scalar"),
        ("bool", "full"),
    ],
    scalars=1,
)


def epilogue_of_ops(ops):
    """The sum of these ops, each on operands where it is finite."""
    steps = [
        ("acc", "acc", {}),
        ("half", "constant", {"value": 0.5}),
        ("size", "abs", ["acc"]),
        ("x", "add", ["size", "half"]),
        ("p", "lt", ["acc", "half"]),
        ("q", "le", ["half", "size"]),
    ]
    total = "acc"
    for op in ops:
        operands, result = POINTWISE[op].split(">")
        floats, booleans = iter(["x", "size" if op != "div" else "half"]), iter("pq")
        steps.append((op, op, [next(floats if kind == "f" else booleans) for kind in operands]))
        if result == "b":
            steps.append((op, "float", [op]))
        steps.append((f"with {op}", "add", [total, op]))
        total = f"with {op}"
    return _graph(steps, [(total, "float16")])
