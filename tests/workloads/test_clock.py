import builtins
import time

from gemmtune.workloads.sources import plan


def test_a_slow_import_of_scipy_does_not_use_up_the_time_limit(monkeypatch):
    real_import, real_time, loads = builtins.__import__, time.monotonic, []

    def slow_import(name, *arguments, **options):
        loads.extend([name] if name == "scipy.optimize" else [])
        return real_import(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", slow_import)
    monkeypatch.setattr(time, "monotonic", lambda: real_time() + 60 * bool(loads))
    problem = {"op": "mm", "m": "u0", "n": 8, "k": 8, "constraints": ["u0 % 16 == 0", "u0 <= 500"]}
    assert len(plan({"problems": [problem, problem | {"n": 16}]})) == 2
    assert loads
