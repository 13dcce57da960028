"""The one place that says which torch.compile backend a workload runs under."""

BACKENDS = ("gemmtune", "inductor", "aot_eager")


def default_backend(on_gpu: bool) -> str:
    """Inductor, under either name, needs minutes of a C++ compiler on a CPU."""
    return "gemmtune" if on_gpu else "aot_eager"
