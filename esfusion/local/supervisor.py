"""The process between esfusion and an engine: `python supervisor.py FOLDER`.

It reads `Popen`'s arguments as one line of JSON. When its input closes, which the kernel sees to however the
parent ends, or on SIGTERM, it stops the engine and removes FOLDER. It also does so if the engine exits.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 20


def supervise() -> int:
    line = sys.stdin.readline()
    if not line.endswith("\n"):
        return 0
    # A flag, not an exception: a signal must not cut the clean-up short.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    # Its own group, because Elasticsearch is a launcher and a server.
    engine = subprocess.Popen(**json.loads(line), stdin=subprocess.DEVNULL, process_group=0)
    while engine.poll() is None and not signals and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(engine.pid, signal.SIGTERM)
        engine.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(engine.pid, signal.SIGKILL)
    status = engine.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Until there is an engine, the closing input is enough.
    try:
        sys.exit(supervise())
    except OSError as error:
        sys.exit(str(error))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
