"""Counts the times that a Python function runs, without wrapping or replacing it."""

import sys


def times_run(function, call, *args):
    """How often `call(*args)` enters `function`."""
    frames, outer = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        call(*args)
    finally:
        sys.setprofile(outer)
    return sum(code is function.__code__ for code in frames)
