"""The `torch.compile` backends that a workload can run under."""

BACKENDS = ("gemmtune", "inductor", "aot_eager")


def default_backend(on_gpu: bool) -> str:
    """gemmtune on a GPU, and `aot_eager` on a CPU, where Inductor needs minutes to compile."""
    return "gemmtune" if on_gpu else "aot_eager"
