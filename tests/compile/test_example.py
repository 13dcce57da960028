import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.sampling import FULL

EXAMPLE = Path(__file__).parents[2] / "examples" / "closed_loop.py"


@pytest.mark.skipif(
    not (FULL or torch.cuda.is_available()), reason="takes minutes: set GEMMTUNE_TEST_FULL=1"
)
def test_the_closed_loop_example_is_tuned_on_its_true_loads_with_no_recompile():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=540)
    assert done.returncode == 0, done.stdout + done.stderr
    phases = [line.partition(":")[0] for line in done.stdout.splitlines()]
    assert phases[:-1] == ["cold", "true", *["tuned on"] * 6, "tuned", "speed-up"]
