"""Termination of a child process when its parent exits, even by SIGKILL.

Usage: python -m nightrec.tasks.runtime.parent_watchdog PARENT_PID MODULE [ARGUMENT ...]
"""

import os
import runpy
import signal
import sys
import threading
import time

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 15  # Between SIGTERM and a forced exit.


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this process once `parent_pid` is no longer the parent pid."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[1]))
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
