"""The user's own code, called at points in a run."""

from typing import Any

import numpy as np


class Callback:
    """Override any of these. To end the run early, raise `ddpm.StopTraining` in one.

    With several workers, only the first calls them.
    """

    def on_step(self, step: int, scalars: dict[str, float]) -> None:
        """Every `train.summary_every` steps, with the means since the last call."""

    def on_samples(self, step: int, images: np.ndarray) -> None:
        """Every `train.sample_every` steps, with the preview's images as `ddpm.sample` gives them."""

    def on_evaluation(self, step: int, results: dict[str, Any]) -> None:
        """Every `evaluate.every` steps, with what `ddpm.evaluate` would return."""

    def on_checkpoint(self, step: int, path: str) -> None:
        """After each checkpoint is whole."""
