import shutil

import pytest

from gemmtune.db.store import Store
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import contiguous_site
from support.planted import Planted


@pytest.fixture
def store(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path / "trials.db")
    with Store(f"sqlite:///{tmp_path / 'trials.db'}") as store:
        yield store


@pytest.fixture
def task():
    """40 rows, in the bucket of 33 to 48."""
    return synthetic_task(contiguous_site("ragged_m", "bfloat16", 40, 32, 32, 4), 40)


@pytest.fixture
def planted(tmp_path):
    return lambda *configs, **options: Planted(list(configs), tmp_path / "log", **options)
