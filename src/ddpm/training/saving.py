"""Saving a run while it goes on training."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from ddpm.config import Config
from ddpm.errors import UserError, first_line
from ddpm.formats import checkpoints
from ddpm.io.background import Background, Write
from ddpm.system import progress
from ddpm.training import retention


class Saver:
    """All of a run's files go through its one queue. So a result is never on disk before the checkpoint ahead of it."""

    def __init__(self, workdir: str, config: Config, writes: bool, on_saved: Callable[[int, str], None]) -> None:
        """Of several workers, only one `writes`."""
        self.workdir, self.config, self.writes, self.on_saved = workdir, config, writes, on_saved
        self.background = Background()
        self.begun_step = self.whole_step = 0
        self.begun_at = time.monotonic()

    def is_busy(self) -> bool:
        self.background.collect()
        return self.begun_step != self.whole_step

    def save(self, step: int, state: Mapping[str, Mapping[str, Any]], notes: dict[str, Any], trusted: bool) -> None:
        """Copy the state and queue it. It first waits for any earlier checkpoint, so memory holds only one copy."""
        if self.is_busy():
            self.background.collect(wait=True)
        self.begun_step, self.begun_at = step, time.monotonic()
        if not self.writes:
            self.whole_step = step
            return
        arrays = {group: checkpoints.as_arrays(variables) for group, variables in state.items()}
        write = functools.partial(self._write, step, arrays, notes, trusted)
        self.background.submit(write, then=functools.partial(self._finish, step))

    def write_result(self, write: Write) -> None:
        """Queue something that the run can do without."""

        def attempt() -> None:
            try:
                write()
            except (OSError, UserError) as error:
                progress.say(f"A result was not written: {first_line(error)}.")

        if self.writes:
            self.background.submit(attempt)

    def _write(self, step: int, arrays: Mapping[str, Any], notes: dict[str, Any], trusted: bool) -> None:
        checkpoints.write(checkpoints.step_path(self.workdir, step), step, self.config, arrays, notes)
        if trusted:  # weights in doubt must not push good ones out
            origin = {"data_digest": notes["data_digest"]}
            retention.keep_snapshot(self.workdir, step, self.config, {"ema": arrays["ema"]}, origin)
            retention.prune(self.workdir, step, self.config.train.keep_checkpoints)

    def _finish(self, step: int) -> None:
        earlier, self.whole_step = self.whole_step, step
        if step != earlier:
            self.on_saved(step, checkpoints.step_path(self.workdir, step))
