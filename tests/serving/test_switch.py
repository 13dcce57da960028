"""When the plugins are on, and what that changes in a process. A stub stands in for vLLM."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist

from gemmtune.integrations import faults, hooks
from gemmtune.integrations.serving import guard, plugins, switch, vllm_hook
from gemmtune.runtime import distributed, winners


@pytest.fixture(autouse=True)
def as_before_afterwards(monkeypatch):
    monkeypatch.setattr(distributed, "_serves", False)
    monkeypatch.setattr(guard, "_said", set())
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    with mock.patch.dict(faults.given_up, clear=True):
        yield


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ({}, False),
        ({"GEMMTUNE_SERVING": "1"}, True),
        ({"GEMMTUNE_RUN": "job"}, True),
        ({"GEMMTUNE_RUN": "job", "GEMMTUNE_SERVING": ""}, True),
        ({"GEMMTUNE_RUN": "job", "GEMMTUNE_SERVING": "0"}, False),
        ({"GEMMTUNE_SERVING": "1", "GEMMTUNE_DISABLE": "1"}, False),
    ],
    ids=str,
)
def test_the_settings(settings, is_on):
    with mock.patch.dict(os.environ, settings):
        assert switch.is_on() == is_on


def test_a_mistyped_setting_leaves_the_engine_stock_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("GEMMTUNE_SERVING", "maybe")
    plugins.vllm()
    assert "GEMMTUNE_SERVING is 'maybe': use 1 or 0" in caplog.text


def test_a_plugin_that_is_off_imports_neither_torch_nor_the_engine():
    program = (
        f"import sys, {plugins.__name__} as plugins; plugins.vllm(); "
        "print([it for it in sys.modules if it == 'torch' or 'vllm' in it or '.runtime' in it])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def load_stub(version, monkeypatch):
    kernels = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, vllm_hook.WORKER, mock.Mock())
    monkeypatch.setitem(sys.modules, vllm_hook.KERNELS, kernels)
    monkeypatch.setenv("GEMMTUNE_SERVING", "1")
    plugins.vllm()


@pytest.mark.parametrize("version", ["0.32.1", "0.34.0", "0.330.0", "dev"])
def test_an_unknown_vllm_is_left_alone(version, monkeypatch, caplog):
    load_stub(version, monkeypatch)
    assert caplog.messages == [
        "gemmtune: vLLM runs its own expert kernel, since gemmtune knows its version 0.33, and not "
        + version
    ]


def test_a_vllm_that_has_moved_its_kernels_still_starts(monkeypatch, caplog):
    load_stub("0.33.1+fork", monkeypatch)
    (warning,) = caplog.messages
    assert "vLLM runs stock, since gemmtune failed there (AttributeError" in warning


def test_a_worker_keeps_its_winners_and_shares_no_store(monkeypatch, caplog):
    assert winners.Table().refreshes_by_itself()
    switch.take_over_process()
    assert not winners.Table().refreshes_by_itself()
    assert hooks._backend() is None
    monkeypatch.setattr(distributed, "_world", lambda: mock.Mock(size=lambda: 2))
    assert distributed.member() is None
    assert not caplog.messages


def test_a_trainer_that_hosts_an_engine_keeps_its_hooks_and_its_ranks(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    switch.take_over_process()
    assert not distributed.serves()
    assert not faults.given_up
