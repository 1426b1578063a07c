"""`ddpm.sample`, `ddpm.progression`, `ddpm.save_samples` and `ddpm.calibrate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ddpm.api.models import check_model
from ddpm.config.schema import MAX_SAMPLES
from ddpm.data import writing
from ddpm.data.labels import Labelled, Labels
from ddpm.errors import UserError, check_seed, check_whole
from ddpm.io import files, outputs

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel
    from ddpm.sampling.guidance import Steering
    from ddpm.sampling.plan import Plan

MAX_CALIBRATED_STEPS = 30
GIF_FRAMES = 50
# For samples that must part ways, where the model's own sampler adds no noise.
STOCHASTIC_SAMPLER = "dpm_sde"


class _Job(NamedTuple):
    plan: Plan
    steering: Steering


def sample(
    model: DiffusionModel,
    num: int | None = None,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    grid: str | None = None,
    labels: Labels | None = None,
    guidance: float | None = None,
    share_until: int | None = None,
    noise: np.ndarray | None = None,
) -> np.ndarray:
    """`num` images as uint8 NHWC. `noise`, float32 NHWC, replaces the starting noise.

    `labels` are taken in turn. Without `num` there is an image for each noise or each of a list of labels, or else 16.
    """
    from ddpm.sampling.executor import generate, to_pixels

    if noise is not None:
        check_model(model)
        noise = np.asarray(noise, np.float32)
        expected = (len(noise) if num is None and noise.ndim else num, *model.config.data.shape)
        if noise.shape != expected or not np.isfinite(noise).all():
            raise UserError(f"noise must be finite and of shape {expected}; its shape is {noise.shape}.")
        num = len(noise)
    count = (int(np.size(labels)) if np.ndim(labels) else 16) if num is None else num  # type: ignore[arg-type]
    plan, steering = _job(model, count, seed, sampler, steps, grid, labels, guidance, share_until)
    return np.concatenate([to_pixels(batch) for batch in generate(model, plan, count, seed, noise, 0, steering)])


def progression(model: DiffusionModel, num: int = 16, frames: int = 10, seed: int = 0, **options: Any) -> np.ndarray:
    """uint8 [num, frames, H, W, C]: the image as predicted at evenly spaced calls, ending in the sample itself.

    `options` are `ddpm.sample`'s sampler, steps, grid, labels, guidance and share_until.
    """
    return _progression(model, _job(model, num, seed, **options), num, frames, seed)


def save_samples(
    model: DiffusionModel,
    out: files.PathLike,
    num: int = 16,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    grid: str | None = None,
    labels: Labels | None = None,
    guidance: float | None = None,
    share_until: int | None = None,
    frames: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write a `.png` grid, an `.npz` file or a folder. Called again after an interruption, it continues.

    With `frames`, or to a `.gif`, it writes the progression.
    """
    from ddpm.io.resumable import Workspace
    from ddpm.sampling.executor import stored_samples
    from ddpm.system.distribute import is_chief

    path, job = files.normalise(out), _job(model, num, seed, sampler, steps, grid, labels, guidance, share_until)
    if frames is None and writing.output_kind(path) == ".gif":
        frames = min(GIF_FRAMES, len(job.plan))
    writing.check_size(path, num * (frames or 1), model.config.data.shape)
    numbers, chief = job.steering.labels, is_chief(model.distribute_strategy)
    turn = 0 if numbers is None else len(numbers)
    each_label = None if numbers is None else Labelled(np.resize(numbers, num), model.config.model.classes)
    with writing.claimed(path, num, overwrite, model.sources(), chief), Workspace(model.distribute_strategy) as space:
        if frames is not None:
            pictures = _progression(model, job, num, frames, seed)
            if chief:
                writing.write_progression(path, pictures, each_label)
            return
        samples = stored_samples(space, model, job.plan, num, seed, job.steering)
        if chief:  # whole turns of the labels make a column for each
            writing.write_images(path, samples.chunks(), num, each_label, turn if turn > 1 and not num % turn else None)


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
    from ddpm.sampling import calibration, plan_files
    from ddpm.system.distribute import is_chief

    path = files.normalise(out)
    check_model(model)
    check_calibration(path, steps, overwrite)
    check_seed(seed)
    chief = is_chief(model.distribute_strategy)
    with outputs.claimed(path, overwrite, model.sources(), writes=chief):
        plan, report = calibration.calibrate(model, steps, seed, guidance)
        if chief:
            plan_files.write(path, plan, model, report)
    return report


def check_calibration(path: str, steps: int, overwrite: bool) -> None:
    check_whole("steps", steps, 1, MAX_CALIBRATED_STEPS)
    if not path.lower().endswith(".json"):
        raise UserError(f"--out must be a .json file, not '{path}'.")
    outputs.check(path, overwrite)


def _job(
    model: DiffusionModel,
    num: int,
    seed: int,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    grid: str | None = None,
    labels: Labels | None = None,
    guidance: float | None = None,
    share_until: int | None = None,
) -> _Job:
    from ddpm.sampling.choosing import make_plan
    from ddpm.sampling.guidance import Steering, choose_labels

    check_model(model)
    check_whole("num", num, 1, MAX_SAMPLES)
    check_seed(seed)
    plan, numbers = make_plan(model, sampler, steps, grid, guidance), choose_labels(model, labels)
    if share_until is None:
        return _Job(plan, Steering(numbers))
    check_whole("share_until", share_until, 0, model.schedule.timesteps - 1)
    if sampler is None and not plan.noise_coefficients.any():
        plan = make_plan(model, STOCHASTIC_SAMPLER, steps, grid, guidance)
    if not plan.noise_coefficients.any():
        raise UserError(
            f"With {plan.name}, samples that share a latent never part. Use --sampler dpm_sde or ancestral."
        )
    if numbers is not None and len(numbers) > 1:
        raise UserError("Samples that share a latent share their class. Give one --label.")
    if share_until <= plan.t[-1]:
        raise UserError(
            f"{plan.name} adds no noise below t = {plan.t[-1]}. Give --share_until above {plan.t[-1]}, or more --steps."
        )
    # A row's noise goes into the next row's x, so the rows that lead down to `share_until` are shared.
    return _Job(plan, Steering(numbers, shared_rows=int(np.sum(plan.t[1:] >= share_until))))


def _progression(model: DiffusionModel, job: _Job, num: int, frames: int, seed: int) -> np.ndarray:
    from ddpm.data.inputs import check_fits_in_memory
    from ddpm.sampling.executor import generate, to_pixels

    check_whole(f"At {len(job.plan)} steps, frames", frames, 1, len(job.plan))
    check_fits_in_memory(num * frames, model.config.data.shape)
    shown = np.linspace(0, len(job.plan) - 1, frames).round().astype(int)[:-1].tolist()
    batches = generate(model, job.plan, num, seed, steering=job.steering, shown_rows=shown)
    return np.concatenate([to_pixels(batch) for batch in batches])
