import pytest

from gemmtune.bench import processes
from gemmtune.core.errors import DaemonError


def test_a_child_gets_none_of_the_users_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", "theirs")
    environment = processes.environment_in(tmp_path, tmp_path / "kernels")
    own = [value for name, value in environment.items() if name.startswith("GEMMTUNE_")]
    assert own == [f"sqlite:///{tmp_path}/unused.db", f"{tmp_path}/kernels"]


def test_a_daemon_that_does_not_start_is_quoted(tmp_path):
    environment = processes.environment_in(tmp_path, tmp_path)
    with (
        pytest.raises(DaemonError, match=r"did not start; .*--unknown"),
        processes.daemon(tmp_path, environment, "--unknown"),
    ):
        pass
