"""`ddpm.sample`, `ddpm.progression`, `ddpm.save_samples` and `ddpm.calibrate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ddpm.api import deferred
from ddpm.api.models import SamplerOptions, loaded
from ddpm.config.schema import MAX_SAMPLES
from ddpm.data import writing
from ddpm.data.labels import Labels
from ddpm.errors import UserError, check_seed, check_whole, option
from ddpm.io import files, outputs

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel
    from ddpm.sampling.executor import Job

DEFAULT_NUM, MAX_CALIBRATED_STEPS = 16, 30


class SampleOptions(SamplerOptions, total=False):
    labels: Labels | None
    """The samples take them in turn."""
    share_until: int | None


def sample(
    model: DiffusionModel,
    num: int | None = None,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    noise: np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    """`num` images, NHWC in the type and units of the model's data. `options` are `SampleOptions`.

    Without `num` there is an image for each noise or each of a list of labels, or else 16. `noise`, float32 NHWC,
    replaces the starting noise.
    """
    noise, labels = None if noise is None else np.asarray(noise, np.float32), np.asarray(options.get("labels"))
    if num is None:
        num = len(noise) if noise is not None and noise.ndim else labels.size if labels.ndim else DEFAULT_NUM
    return deferred.executor.draw(*_job(model, num, seed, sampler=sampler, steps=steps, noise=noise, **options))


def progression(
    model: DiffusionModel, num: int = DEFAULT_NUM, frames: int = 10, seed: int = 0, **options: Unpack[SampleOptions]
) -> np.ndarray:
    """[num, frames, H, W, C]: the image as predicted at evenly spaced calls, ending in the sample itself."""
    return deferred.sampling.progression(*_job(model, num, seed, **options), frames)


def save_samples(
    model: DiffusionModel,
    out: files.PathLike,
    num: int = DEFAULT_NUM,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    frames: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a `.png` grid, an `.npz` file or a folder. Called again after an interruption, it continues.

    With `frames`, or to a `.gif`, it writes the progression. `options` are `SampleOptions`.
    """
    writing.check_output(path := files.normalise(out), overwrite)
    model, job = _job(model, num, seed, sampler=sampler, steps=steps, **options)
    deferred.sampling.save(model, job, path, frames, overwrite)


def calibrate(
    model: DiffusionModel,
    out: files.PathLike,
    steps: int = 10,
    seed: int = 0,
    *,
    guidance: float | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit a sampler of `steps` calls to this model and write it to the `.json` file `out`. Returns its errors."""
    check_whole("steps", steps, 1, MAX_CALIBRATED_STEPS)
    check_seed(seed)
    if not (path := files.normalise(out)).lower().endswith(".json"):
        raise UserError(f"{option.out} must be a .json file, not '{path}'.")
    outputs.check(path, overwrite)
    model = loaded(model)
    return deferred.calibration.save(model, path, steps, seed, guidance, overwrite)


def _job(model: DiffusionModel, num: int, seed: int, **options: Any) -> tuple[DiffusionModel, Job]:
    check_whole("num", num, 1, MAX_SAMPLES)
    check_seed(seed)
    model = loaded(model)
    return model, deferred.sampling.make_job(model, num, seed, **options)
