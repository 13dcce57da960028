"""The tutorial and the README's first example run as they are written."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRINT_METRICS = """
python -c "import httpx; print(httpx.get('$GEMMTUNE_URL/metrics', trust_env=False).text)"
"""


def blocks_of(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def lines_of(output):
    """The lines of some output, less what differs between runs: numbers and widths."""
    masked = re.sub("─+", "─", re.sub(r"\d[\d.,]*", "0", output))
    return [" ".join(line.split()) for line in masked.splitlines()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def environment():
    """A new user's shell, with this environment active."""
    own = ("GEMMTUNE_KERNEL", "TRITON_INTERPRET")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {name: value for name, value in os.environ.items() if name not in own} | {"PATH": path}


def run_in_bash(script, folder, environment):
    """Return what the script prints, and end whatever it leaves running."""
    with subprocess.Popen(
        ["bash", "-ec", f"exec > stdout 2> stderr\n{script}"],
        cwd=folder,
        env=environment,
        start_new_session=True,
    ) as shell:
        try:
            shell.wait(timeout=500)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, (folder / "stderr").read_text()
    return (folder / "stdout").read_text()


def test_the_tutorial_runs_with_no_gpu_and_prints_what_it_shows(tmp_path, environment):
    page = (ROOT / "docs/tutorial.md").read_text().replace("4366", str(free_port()))
    (_, install), *blocks = blocks_of(page)
    assert "pip install" in install  # which `make test` has done
    steps, shown = [], []
    for language, text in blocks:
        if language == "python":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "sh":
            steps.append(text)
        else:
            shown += lines_of(text)

    *steps, stop_daemon = steps
    script = "".join([*steps, PRINT_METRICS, stop_daemon, "wait"])
    printed = run_in_bash(script, tmp_path, environment | {"CUDA_VISIBLE_DEVICES": ""})

    remaining = iter(lines_of(printed))
    assert shown
    assert next((line for line in shown if line not in remaining), None) is None, printed
    errors = re.findall(r"error against torch: (\S+)", printed)
    assert [float(error) < 0.01 for error in errors] == [True, True]
    lookups = dict(re.findall(r'gemmtune_lookups_total{result="(\w+)"} (\S+)', printed))
    assert float(lookups["hit"]) >= 2
    assert float(lookups["miss"]) == 0


def test_the_readmes_first_example_runs(tmp_path, environment):
    blocks = blocks_of((ROOT / "README.md").read_text())
    example = next(text for language, text in blocks if language == "python")
    checks = """
product = torch._grouped_mm(x, w.mT, offs)
for got, expected in ((y, product), (h, product.relu()), (z, product)):
    torch.testing.assert_close(got, expected)
"""
    (tmp_path / "example.py").write_text(example + checks)
    run_in_bash("python example.py", tmp_path, environment)
