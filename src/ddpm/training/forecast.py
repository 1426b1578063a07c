"""A dry run: a few steps and calls that write nothing, and what they say about the whole run."""

import datetime
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ddpm.errors import NumericalError
from ddpm.evaluation.metrics import METRICS, Needs
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Job, draw
from ddpm.sampling.requests import conditions_for
from ddpm.system import distribute, progress
from ddpm.training.reporting import PREVIEW_STEPS
from ddpm.training.trainer import Trainer

TIMED_SECS = 3.0


class Forecast(NamedTuple):
    steps: int
    """That are still to be taken."""
    steps_per_sec: float
    training_secs: float
    sampling_secs: float
    """For all previews and evaluations. Feature networks and the bound come on top."""
    memory_bytes: int
    device_memory_bytes: int | None
    workdir_bytes: int
    cache_bytes: int

    def __str__(self) -> str:
        def duration(secs: float) -> str:
            return str(datetime.timedelta(seconds=round(secs)))

        def size(count: int) -> str:
            return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"

        on_device = f", and {size(self.device_memory_bytes)} on each device" if self.device_memory_bytes else ""
        return (
            f"Time    {duration(self.training_secs)} for {self.steps:,} steps at {self.steps_per_sec:.3g} a second, "
            f"and {duration(self.sampling_secs)} to sample for previews and evaluations\n"
            f"Memory  {size(self.memory_bytes)}{on_device}\n"
            f"Disk    up to {size(self.workdir_bytes)} in the workdir, and {size(self.cache_bytes)} in the cache"
        )


def forecast(trainer: Trainer) -> Forecast:
    trainer.describe()
    progress.say("Timing a few steps")
    train, batches = trainer.config.train, trainer.batches()

    def take_steps(count: int) -> None:
        first, stop = (tf.constant(step, tf.int64) for step in (trainer.step, trainer.step + count))
        if not trainer.train_step.run(batches, first, stop)[0].applied:
            raise NumericalError("The first steps gave no finite gradient. Check the network, the loss and the data.")

    left, secs = max(0, train.steps - trainer.step), _secs_each(trainer, take_steps, train.steps)
    sampling_secs = _sampling_secs(trainer, left)
    sizes = {
        group: sum(math.prod(variable.shape) * variable.dtype.size for variable in variables.values())
        for group, variables in trainer.train_step.state.items()
    }
    saves = math.ceil(left * secs / max(train.checkpoint_secs, secs)) + _times(train.sample_every, left)
    disk = (train.keep_checkpoints + 1) * sum(sizes.values()) + min(train.keep_snapshots, saves) * sizes["ema"]
    disk += 2 * (sizes["ema"] + sizes["raw"]) * bool(trainer.evaluator)  # the best, and the one that replaces it
    # A save holds a copy of the state, and one group of it as a file.
    memory = _peak_memory() + sum(sizes.values()) + max(sizes.values())
    cached = trainer.images.cache_bytes
    return Forecast(left, 1 / secs, left * secs, sampling_secs, memory, _peak_device_memory(trainer), disk, cached)


def _sampling_secs(trainer: Trainer, steps: int) -> float:
    config, settings = trainer.config, trainer.config.evaluate
    model, calls = trainer.averaged_model(), _times(config.train.sample_every, steps) * PREVIEW_STEPS
    calls *= config.train.sample_count
    if trainer.evaluator and any(Needs.FEATURES in METRICS[name].needs for name in trainer.evaluator.settings.metrics):
        plan = make_plan(model, settings.sampler, settings.steps, settings.grid, settings.guidance)
        calls += _times(settings.every, steps) * settings.num * len(plan) * (1 if plan.guidance == 1 else 2)
    if not calls:
        return 0
    batch = model.inference_batch(settings.num) * trainer.strategy.num_replicas_in_sync

    def sample(count: int) -> None:
        draw(model, Job(make_plan(model, "ddim", count, guidance=1), batch, 0, conditions_for(model)))

    return _secs_each(trainer, sample, model.schedule.timesteps) * calls / batch


def _secs_each(trainer: Trainer, repeat: Callable[[int], Any], most: int) -> float:
    """The first call compiles, and the second finds out how many repeats are worth timing."""

    def timed(count: int) -> float:
        started = time.monotonic()
        repeat(count)
        return (time.monotonic() - started) / count

    timed(1)
    secs = timed(1)
    count = int(distribute.from_all_hosts(trainer.strategy, min(most, int(TIMED_SECS / secs)))[0])
    return timed(count) if count else secs


def _times(interval: int, steps: int) -> int:
    return math.ceil(steps / interval) if interval else 0


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_device_memory(trainer: Trainer) -> int | None:
    """TensorFlow can tell only for a GPU of this machine."""
    if not tf.config.list_logical_devices("GPU") or distribute.device_kind(trainer.strategy) != "GPU":
        return None
    return tf.config.experimental.get_memory_info("GPU:0")["peak"]
