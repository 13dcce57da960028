"""A lock that holds back `fork`, for work in background threads that a child must not inherit.

Pydantic sets parts of itself up on first use, under native locks. A child that is forked meanwhile
waits for them for ever. Only computing may be done under this lock, and never any waiting.
"""

import os
import threading

no_fork = threading.RLock()

os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
