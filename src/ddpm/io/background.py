"""Writing files on another thread, so that a slow disk or bucket doesn't hold up the devices."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

Write: TypeAlias = Callable[[], Any]


class Background:
    """Writes happen one at a time, in order. Once one has failed the rest are dropped, as they may rest on it."""

    def __init__(self) -> None:
        self._pool, self._failed = ThreadPoolExecutor(1), False
        self._submitted: collections.deque[tuple[Future, Write | None]] = collections.deque()

    def submit(self, write: Write, then: Write | None = None) -> None:
        """`collect` calls `then` once the write has succeeded."""
        self._submitted.append((self._pool.submit(self._attempt, write), then))

    def collect(self, wait: bool = False) -> None:
        """Deal with the writes that have ended, or wait for all. It raises the error of one that failed."""
        while self._submitted and (wait or self._submitted[0][0].done()):
            self._submitted[0][0].exception()  # Ctrl-C during this wait leaves the write in the queue
            future, then = self._submitted.popleft()
            if future.result() and then:
                then()

    def close(self) -> None:
        """Let the write in progress end, and drop any others."""
        self._pool.shutdown(cancel_futures=True)

    def _attempt(self, write: Write) -> bool:
        if not self._failed:
            self._failed = True
            write()
            self._failed = False
        return not self._failed
