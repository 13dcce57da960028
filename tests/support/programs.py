"""The programs that `.ci/install-monitoring` installs."""

import os
import shutil

import pytest


def program(name):
    """Its path. If it is missing the test is skipped or, in CI, fails."""
    give_up = pytest.skip if os.environ.get("CI", "").lower() in ("", "0", "false") else pytest.fail
    return shutil.which(name) or give_up(f"{name} is not installed: run .ci/install-monitoring")
