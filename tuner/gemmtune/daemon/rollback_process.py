"""Rolling a large database back in a process of its own.

In a thread of the daemon, the work would share the interpreter with lookups, and slow them down.
"""

import json
import os
import subprocess
import sys

from gemmtune.core import errors
from gemmtune.core.wire import from_data
from gemmtune.db import clock, rollback
from gemmtune.db.database import Database
from gemmtune.db.snapshots import Rollback

LARGE_TICKS = 2048  # with fewer, starting a process takes longer than any rollback


def roll_back(database: Database, name: str) -> Rollback:
    """`rollback.roll_back`, with the same result and errors."""
    with database.read() as connection:
        is_large = clock.now(connection).tick >= LARGE_TICKS
    if not is_large or database.url is None:
        return rollback.roll_back(database, name)
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([database.url, name]).encode(),  # a command line would show the password
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise errors.DaemonError(
            f"the rollback's process died ({last or child.returncode}), so it was done wholly or "
            f"not at all: `gemmtune snapshot diff {name}` says which"
        )
    answer = json.loads(child.stdout)
    if "error" in answer:
        raise getattr(errors, answer["error"])(answer["message"])
    return from_data(Rollback, answer)


def _main() -> None:
    url, name = json.load(sys.stdin)
    try:
        answer = vars(rollback.roll_back(Database(url), name))
    except errors.GemmtuneError as error:
        answer = {"error": type(error).__name__, "message": str(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # the operator need not wait for its memory to be freed object by object


if __name__ == "__main__":
    _main()
