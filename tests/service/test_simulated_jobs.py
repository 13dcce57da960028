"""The start of a large job, at a small size, and with a wait that load cannot use up."""

import pytest

from gemmtune.db.store import Store
from service import jobs
from service.daemons import Daemon


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_all_ranks_start_alike_and_the_daemon_hears_from_few(tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    with Store(url) as store, Daemon("--db", url, log=tmp_path / "log") as daemon:
        figures = jobs.measure(str(daemon.listening().http.base_url), store, ranks=80, wait_s=30)
    assert jobs.failures(figures) == []
    assert (figures["many"]["on_winners"], figures["daemon_down"]["on_defaults"]) == (80, 80)
