"""Temporary directories that a later command deletes if their process was killed.

Staged events, downloaded files and unpublished releases pass through temporary directories, so
they contain personal data. Each is locked with `flock` while it is in use. The kernel releases
that lock when the process dies, which is how an abandoned directory is recognised.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from functools import cache
from pathlib import Path

_PREFIX = "nightrec-scratch-"


class TempDirectory:
    """A locked directory under the system's temporary directory, readable only by its owner.

    As a context manager it yields its path, like `tempfile.TemporaryDirectory`.
    """

    def __init__(self) -> None:
        _delete_abandoned_once()
        self.name, descriptor = _create_locked_directory()
        self.cleanup = weakref.finalize(self, _delete_locked_directory, self.name, descriptor)

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def delete_abandoned_directories() -> None:
    """Delete this machine's temporary directories whose process no longer exists."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # OSError: the directory is locked, already deleted, or belongs to another account.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)


# For processes that do not run a CLI command, such as a restarted Dask worker.
_delete_abandoned_once = cache(delete_abandoned_directories)


def _create_locked_directory() -> tuple[str, int]:
    """Create and `flock` a temporary directory. Return its path and the lock's file descriptor."""
    while True:
        path = tempfile.mkdtemp(prefix=_PREFIX)
        # Until the lock is held, another process can delete the directory as abandoned.
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if Path(path).exists():
                return path, descriptor
            os.close(descriptor)


def _delete_locked_directory(path: str, descriptor: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)
