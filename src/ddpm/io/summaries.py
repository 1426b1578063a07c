"""Writing to TensorBoard."""

import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ddpm.errors import first_line
from ddpm.io import files
from ddpm.system import progress
from ddpm.system.runtime import on_this_machine

# An object store uploads a whole file again at every flush, so there a new file is begun after this many values.
VALUES_IN_A_REMOTE_FILE = 2000


class Summaries:
    """A write that fails is reported, and never costs the work that it describes."""

    def __init__(self, folder: str) -> None:
        self._folder, self._count = folder, 0
        self._writer: Any = None

    def write(self, by_step: Mapping[int, Mapping[str, float | np.ndarray]]) -> None:
        """Numbers as scalars, and uint8 HWC arrays of one or three channels as images."""
        try:
            with on_this_machine():
                if self._writer is None or (files.is_remote(self._folder) and self._count >= VALUES_IN_A_REMOTE_FILE):
                    self._begin_file()
                with self._writer.as_default():  # leaving this block flushes
                    for step, values in by_step.items():
                        for name, value in values.items():
                            if isinstance(value, np.ndarray):
                                tf.summary.image(name, value[None], step)
                            else:
                                tf.summary.scalar(name, value, step)
                        self._count += len(values)
        except (tf.errors.OpError, OSError) as error:
            progress.say(f"Step {max(by_step):,} was not written to TensorBoard: {first_line(error)}.")

    def _begin_file(self) -> None:
        files.make_folder(self._folder)
        never = {"max_queue": 2**20, "flush_millis": 2**30}
        self._writer = tf.summary.create_file_writer(self._folder, filename_suffix=f".{uuid.uuid4().hex[:6]}", **never)
        self._count = 0
