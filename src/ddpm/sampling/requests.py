"""From what the user asks for to a `Job`, and from its samples to a file."""

from typing import Any

import numpy as np

from ddpm.data import writing
from ddpm.data.inputs import check_fits_in_memory
from ddpm.data.labels import Labelled, Labels, class_numbers
from ddpm.diffusion.conditions import Conditions
from ddpm.errors import UserError, check_whole, option
from ddpm.io.resumable import Workspace
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Job, draw, stored_samples
from ddpm.system.distribute import is_chief

GIF_FRAMES = 50
# For samples that must part ways, where the model's own sampler adds no noise.
STOCHASTIC_SAMPLER = "dpm_sde"


def conditions_for(model: DiffusionModel, labels: Labels | None = None) -> Conditions:
    """Unless told otherwise, a model with classes draws each in turn."""
    classes = model.config.model.classes
    if labels is None:
        return {"labels": np.arange(len(classes), dtype=np.int32)} if classes else {}
    return {"labels": class_numbers(classes, labels)}


def make_job(
    model: DiffusionModel,
    num: int,
    seed: int,
    labels: Labels | None = None,
    share_until: int | None = None,
    noise: np.ndarray | None = None,
    **sampler: Any,
) -> Job:
    """`sampler` holds the arguments of `make_plan`."""
    if noise is not None and (noise.shape != (num, *model.codec.shape) or not np.isfinite(noise).all()):
        raise UserError(f"{option.noise} must be finite and of shape {(num, *model.codec.shape)}, not {noise.shape}.")
    plan, conditions = make_plan(model, **sampler), conditions_for(model, labels)
    if share_until is None:
        return Job(plan, num, seed, conditions, noise)
    check_whole("share_until", share_until, 0, model.schedule.timesteps - 1)
    if sampler.get("sampler") is None and not plan.noise_coefficients.any():
        sampler["sampler"] = STOCHASTIC_SAMPLER
        plan = make_plan(model, **sampler)
    if not plan.noise_coefficients.any():
        raise UserError(
            f"With {plan.name}, samples that share a latent never part. Use the sampler dpm_sde or ancestral."
        )
    if any(len(values) > 1 for values in conditions.values()):
        raise UserError(f"Samples that share a latent share their class. Give one as {option.labels}.")
    if share_until <= (last := plan.t[-1]):
        raise UserError(
            f"{plan.name} adds no noise below t = {last}. Give {option.share_until} above {last}, or more steps."
        )
    # A row's noise goes into the next row's x, so the rows that lead down to `share_until` are shared.
    return Job(plan, num, seed, conditions, noise, shared_rows=int(np.sum(plan.t[1:] >= share_until)))


def progression(model: DiffusionModel, job: Job, frames: int) -> np.ndarray:
    check_whole("frames", frames, 1, len(job.plan))
    check_fits_in_memory(job.num * frames, model.config.data.shape)
    return draw(model, job, np.linspace(0, len(job.plan) - 1, frames).round().astype(int)[:-1].tolist())


def save(model: DiffusionModel, job: Job, path: str, frames: int | None, overwrite: bool) -> None:
    if frames is None and writing.output_kind(path) == ".gif":
        frames = min(GIF_FRAMES, len(job.plan))
    writing.check_size(path, job.num * (frames or 1), model.config.data.shape)
    strategy, turn = model.distribute_strategy, job.conditions.get("labels", ())
    labels = Labelled(np.resize(turn, job.num), model.config.model.classes) if len(turn) else None
    columns = len(turn) if len(turn) > 1 and not job.num % len(turn) else None  # a column for each label
    with writing.claimed(path, job.num, overwrite, model.sources(), is_chief(strategy)), Workspace(strategy) as space:
        if frames is None:
            samples = stored_samples(space, model, job)
            if is_chief(strategy):
                writing.write_images(path, samples.chunks(), job.num, labels, columns, model.view)
        else:
            pictures = progression(model, job, frames)
            if is_chief(strategy):
                writing.write_progression(path, pictures, labels, model.view)
