"""The one place that says which torch.compile backend a workload runs under."""

BACKENDS = ("inductor", "aot_eager")


def default_backend(on_gpu: bool) -> str:
    """Inductor needs minutes of a C++ compiler on a CPU, for code that no GPU job runs."""
    return "inductor" if on_gpu else "aot_eager"
