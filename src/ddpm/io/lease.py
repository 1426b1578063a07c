"""Keeping a second live job away from a workdir or an output, without locking out the restart of a killed one."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from ddpm.errors import UserError
from ddpm.io import files
from ddpm.system import progress

HEARTBEAT_SECS = 10.0


@contextlib.contextmanager
def held(path: str, refusal: str) -> Iterator[None]:
    """Hold the lease that the file at `path` stands for, or raise `refusal` if a live job does."""
    files.make_folder(os.path.dirname(path))
    with (_heartbeat if files.is_remote(path) else _lock)(path, UserError(refusal)):
        yield


@contextlib.contextmanager
def _lock(path: str, taken: UserError) -> Iterator[None]:
    """The operating system lets go of it however the process ends."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise taken from None
    try:
        yield
    finally:
        files.remove(path)
        lock.release()


@contextlib.contextmanager
def _heartbeat(path: str, taken: UserError) -> Iterator[None]:
    """Object stores have no locks. A live job keeps rewriting the file, so no clocks need to agree."""

    def last_beat() -> bytes | None:
        return files.read(path) if files.exists(path) else None

    if (found := last_beat()) is not None:
        progress.say("Waiting to see whether the last job here is still running")
        time.sleep(3 * HEARTBEAT_SECS)
        if last_beat() not in (found, None):
            raise taken
    # Of two jobs that start together, the one that wrote last goes on.
    files.write(path, claim := uuid.uuid4().bytes)
    time.sleep(HEARTBEAT_SECS / 10)
    if last_beat() != claim:
        raise taken
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(HEARTBEAT_SECS):
            with contextlib.suppress(OSError):  # the next beat may get through
                files.write(path, uuid.uuid4().bytes)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        files.remove(path)
