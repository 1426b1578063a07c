"""What training shows: TensorBoard scalars, sample grids and a profile."""

import contextlib
import os
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ddpm.data.writing import grid, write_png
from ddpm.io import files
from ddpm.io.summaries import Summaries
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import generate, to_pixels
from ddpm.sampling.guidance import Steering, choose_labels
from ddpm.system import distribute

PREVIEW_STEPS = 12


class Reporter:
    """Every process calls it, since sampling takes all replicas; only the chief writes."""

    def __init__(self, workdir: str, strategy: distribute.Strategy) -> None:
        self.workdir, self._strategy = workdir, strategy
        self._writes = distribute.is_chief(strategy)
        self._summaries = Summaries(workdir)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._writes:
            self._summaries.write(step, values)

    def samples(self, step: int, model: DiffusionModel) -> None:
        """The same noises each time, with a quick sampler whatever the model's own is."""
        plan = make_plan(model, "adams", min(PREVIEW_STEPS, model.schedule.timesteps), "logistic")
        steering = Steering(choose_labels(model))
        batches = generate(model, plan, model.config.train.sample_count, model.config.seed, steering=steering)
        picture = grid(to_pixels(np.concatenate(list(batches))))
        if self._writes:
            # An event file of its own, because an object store uploads a whole file again at every flush.
            Summaries(os.path.join(self.workdir, "samples")).write(step, {"samples": picture})
            write_png(self._samples_path(step), picture)

    def has_samples(self, step: int) -> bool:
        return bool(distribute.from_all_hosts(self._strategy, files.exists(self._samples_path(step)))[0])

    def profile(self) -> contextlib.AbstractContextManager:
        return tf.profiler.experimental.Profile(self.workdir) if self._writes else contextlib.nullcontext()

    def _samples_path(self, step: int) -> str:
        return os.path.join(self.workdir, "samples", f"step-{step:08d}.png")
