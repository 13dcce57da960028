"""The problems whose spaces are recorded: every kind of work, on few layouts to share binaries."""

import dataclasses

from gemmtune.core.epilogue import Capture, Epilogue, Node
from gemmtune.core.problem import Load, Problem, Task
from gemmtune.kernels.epilogue.builder import Builder
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import BUILT_IN
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.sites import contiguous_site


def reference_tasks() -> list[Task]:
    gelu = _gelu_and_residual()
    return [
        _routed("qwen3-30b", "down wgrad", 8192),
        _routed("qwen3-30b", "down wgrad", 1024),
        _routed("qwen3-30b", "gate_up forward", 1),
        _routed("dsv2-lite", "down forward", 16),
        _routed("qwen3-30b", "down forward", 256),
        _routed("qwen3-30b", "gate_up forward", 1024),
        _routed("dsv2-lite", "gate_up forward", 4096),
        _routed("qwen3-30b", "down dgrad", 8192),
        _routed("dsv2-lite", "down dgrad", 1024),
        _dense(8192, 4096, 1024, gelu),
        _dense(2048, 2048, 4096, gelu),
        _routed("dsv2-lite", "down wgrad", 4096),
        _dense(16, 4096, 4096),
        _dense(512, 4096, 2048),
        _dense(8192, 4096, 1024),
        _routed("qwen3-30b", "down wgrad", 16),
        _routed("qwen3-30b", "down dgrad", 4),
        _routed("qwen3-30b", "down forward", 4096),
    ]


def _routed(model: str, step: str, tokens: int) -> Task:
    tasks = model_tasks(BUILT_IN[model], PlanOptions((tokens,), backward=True))
    task = next(task for task in tasks if step in task.label)
    return dataclasses.replace(task, label=f"{model} {step} {tokens}")


def _dense(m: int, n: int, k: int, epilogue: Epilogue | None = None) -> Task:
    site = contiguous_site("dense", "bfloat16", m, n, k, epilogue=epilogue)
    return Task(Problem.at(site, m), (Load(m),), f"{'gelu' if epilogue else 'dense'} {m}x{n}x{k}")


def _gelu_and_residual() -> Epilogue:
    """An epilogue that stores `gelu(x) + residual` and, for the backward pass, `x = acc + bias`."""
    builder = Builder()
    bias, residual = (builder.add(Node("capture", index=index)) for index in range(2))
    x = builder.add(Node("acc")) + bias
    y = x * 0.5 * (((x + x * x * x * 0.044715) * 0.7978846)("tanh") + 1.0) + residual
    captures = Capture("bfloat16", "row"), Capture("bfloat16", "full")
    return builder.finish([(y, "bfloat16"), (x, "bfloat16")], captures, 0)
