"""Every Python that a test starts keeps torch's modules away from the garbage collector.

Walking them, as they are imported and again at the exit, takes a fifth of a short process's time.
What the process makes after those imports is collected as usual.
"""

import gc
import sys


def _is_being_imported(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _freeze_torch(phase, details):
    if _is_being_imported("torch") or _is_being_imported("torch._dynamo"):
        gc.freeze()
    elif "torch._dynamo" in sys.modules:  # which would trace this function
        gc.callbacks.remove(_freeze_torch)


gc.callbacks.append(_freeze_torch)
