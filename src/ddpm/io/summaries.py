"""Writing to TensorBoard."""

import uuid
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ddpm.errors import first_line
from ddpm.system import progress
from ddpm.system.runtime import on_this_machine


class Summaries:
    """One event file. A write that fails is reported, and never costs the work that it describes."""

    def __init__(self, folder: str) -> None:
        self._folder, self._writer = folder, None

    def write(self, step: int, values: Mapping[str, float | np.ndarray]) -> None:
        """Numbers as scalars, and uint8 HWC arrays of one or three channels as images."""
        try:
            with on_this_machine():
                writer = self._writer or tf.summary.create_file_writer(
                    self._folder, filename_suffix=f".{uuid.uuid4().hex[:6]}"
                )
                self._writer = writer
                with writer.as_default(step):
                    for name, value in values.items():
                        if isinstance(value, np.ndarray):
                            tf.summary.image(name, value[None])
                        else:
                            tf.summary.scalar(name, value)
                writer.flush()
        except tf.errors.OpError as error:
            progress.say(f"Step {step:,} was not written to TensorBoard: {first_line(error)}.")
