import contextlib
import gc

from gemmtune.core.collector import collector_paused


def test_a_pause_that_begins_as_another_ends_leaves_the_collector_on(monkeypatch):
    is_enabled, other_thread = gc.isenabled, contextlib.ExitStack()

    def ask_and_let_the_other_end():
        with other_thread:
            return is_enabled()

    other_thread.enter_context(collector_paused())
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", ask_and_let_the_other_end)
        with collector_paused():
            pass
    left_on = gc.isenabled()
    gc.enable()
    assert left_on
