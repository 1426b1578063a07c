"""Variations, inpainting, interpolation and inversion of real images."""

import zlib
from typing import Any

import numpy as np

from ddpm.data import writing
from ddpm.data.inputs import Input, Inputs, Read, check_fits_in_memory, listed, read_inputs
from ddpm.data.labels import Labels
from ddpm.data.targets import Target
from ddpm.diffusion.conditions import Conditions
from ddpm.diffusion.process import add_noise
from ddpm.errors import UserError, check_whole, option
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import checked_guidance, kept_in_range, make_plan
from ddpm.sampling.editing_plans import inversion, repainting, slerp
from ddpm.sampling.executor import Job, draw, noise, solve
from ddpm.sampling.plan import Plan
from ddpm.sampling.requests import conditions_for
from ddpm.system.distribute import is_chief
from ddpm.system.randomness import Purpose

INVERSION_STEPS, INPAINTING_STEPS, MIXING_STEPS, MAX_VISITS = 60, 40, 100, 100
# A pixel of the resized mask counts as white from this grey up, so that thin strokes survive shrinking.
MASK_THRESHOLD = 64
NOISED_AT_ONCE = 64


class Edit:
    """`num` results for each input image, which are also written to `path` if there is one."""

    def __init__(
        self,
        model: DiffusionModel,
        num: int,
        seed: int,
        path: str | None,
        overwrite: bool,
        labels: Labels | None = None,
        guidance: float | None = None,
    ) -> None:
        self.model, self.num, self.seed, self.path, self.overwrite = model, num, seed, path, overwrite
        self.inputs, self.noise_numbers = list[object](model.sources()), np.arange(0)
        # The input's class is not known, so without a label the model works as one that has no classes.
        self.conditions = {} if labels is None else conditions_for(model, labels)
        if labels is None and model.config.model.conditional:
            model.check_knows_no_label(f"Give {option.labels}")
            if guidance not in (None, 1):
                raise UserError(f"{option.guidance} steers toward a class. Give {option.labels} too.")
            guidance = 1.0
        self.guidance = guidance

    def vary(self, images: Inputs, strength: float, sampler: str | None, steps: int | None) -> np.ndarray:
        if not 0 < strength <= 1:
            raise UserError(f"{option.strength} must be above 0 and at most 1, not {strength}.")
        start = max(1, round(strength * self.model.schedule.timesteps) - 1)
        plan = make_plan(self.model, sampler, steps, guidance=self.guidance, start=start)
        x0 = np.repeat(self._read(images)[0], self.num, axis=0)
        return self._finish(plan, start=self._noised(x0, plan, self.noise_numbers))

    def inpaint(self, images: Inputs, mask: Inputs, steps: int | None, visits: int) -> np.ndarray:
        check_whole("visits", visits, 1, MAX_VISITS)
        guidance = checked_guidance(self.model, self.guidance)
        plan = repainting(self.model.schedule, _steps(self.model, steps, INPAINTING_STEPS), visits, guidance)
        (x0, sizes), masks = self._read(images), listed(mask)
        self.inputs += [getattr(item, "filename", item) for item in masks]
        painted = _painted(masks, sizes, self.model.config.data.image_size)
        known = np.repeat(np.where(painted, np.float32(np.nan), x0), self.num, axis=0)
        return self._finish(plan, known=known)

    def interpolate(self, first: Input, second: Input, time: int | None, steps: int | None) -> np.ndarray:
        model, ends, shares = self.model, self._read([first, second])[0], np.linspace(0, 1, self.num, dtype=np.float32)
        if len(ends) != 2:
            raise UserError(f"Interpolation takes two images, not {len(ends)}.")
        if any(len(values) > 1 for values in self.conditions.values()):
            raise UserError("Interpolation takes one label, for both images.")
        self.noise_numbers = self.noise_numbers[: self.num]
        if time is None:
            noises = _invert(model, ends, steps, self.conditions, 1.0)
            plan = make_plan(model, "adams", _steps(model, steps, INVERSION_STEPS), "logsnr", 1.0)
            return self._finish(plan, start=slerp(noises[0], noises[1], shares))
        check_whole("time", time, 1, model.schedule.timesteps - 1)
        plan = make_plan(model, "ancestral", _steps(model, steps, MIXING_STEPS), "uniform", 1.0, start=time)
        mixed = ends[0] + np.multiply.outer(shares, ends[1] - ends[0])
        start = self._noised(mixed, plan, np.full(self.num, self.noise_numbers[0]))
        return self._finish(plan, start=start, shared_rows=len(plan))

    def _read(self, images: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images as x0, and their own sizes.

        Each result's noise depends on its image as well as on the seed. Otherwise an image that was sampled or edited
        with the same seed would get the very noise that it was made from, which distorts it.
        """
        given = listed(images)
        self.inputs += [getattr(item, "filename", item) for item in given]  # a Pillow image may be a file's
        self._pixels, sizes = _read_for(self.model, given)
        x0 = self.model.codec.encode(self._pixels).numpy()
        check_fits_in_memory(len(x0) * self.num, x0.shape[1:])
        checksums = np.array([zlib.crc32(image.tobytes(), place) for place, image in enumerate(x0)])
        self.noise_numbers = np.add.outer(checksums, np.arange(self.num)).ravel() % 2**31
        return x0, sizes

    def _noised(self, x0: np.ndarray, plan: Plan, numbers: np.ndarray) -> np.ndarray:
        """x at the plan's first time."""
        x = np.empty_like(x0)
        for part in (slice(first, first + NOISED_AT_ONCE) for first in range(0, len(x0), NOISED_AT_ONCE)):
            eps = noise(Purpose.EDITING_NOISE, self.seed, 0, numbers[part], x0.shape[1:])
            x[part] = add_noise(self.model.schedule, x0[part], plan.t[:1], eps)
        return x

    def _draw(self, job: Job) -> np.ndarray:
        """Known pixels are put back as they came, as the codec may have clipped or rounded them."""
        images = draw(self.model, job)
        return images if job.known is None else np.where(np.isnan(job.known), images, self._pixels.repeat(self.num, 0))

    def _finish(self, plan: Plan, **fields: Any) -> np.ndarray:
        conditions = {name: np.repeat(values, self.num, axis=0) for name, values in self.conditions.items()}
        job = Job(plan, len(self.noise_numbers), self.seed, conditions, noise_numbers=self.noise_numbers, **fields)
        if self.path is None:
            return self._draw(job)
        writing.check_size(self.path, job.num, self.model.config.data.shape)
        chief = is_chief(self.model.distribute_strategy)
        with writing.claimed(self.path, job.num, self.overwrite, self.inputs, chief):
            images = self._draw(job)
            if chief:
                writing.write_images(
                    self.path, [images], job.num, None, self.num if self.num > 1 else None, self.model.view
                )
        return images


def invert(
    model: DiffusionModel, images: Inputs, steps: int | None, labels: Labels | None, guidance: float | None
) -> np.ndarray:
    x0 = model.codec.encode(_read_for(model, images).pixels).numpy()
    return _invert(model, x0, steps, conditions_for(model, labels), checked_guidance(model, guidance))


def _invert(
    model: DiffusionModel, x0: np.ndarray, steps: int | None, conditions: Conditions, guidance: float
) -> np.ndarray:
    plan = kept_in_range(model, inversion(model.schedule, _steps(model, steps, INVERSION_STEPS), guidance))
    return solve(model, Job(plan, len(x0), 0, conditions, np.float32(model.schedule.alpha[0]) * x0))


def _read_for(model: DiffusionModel, images: Inputs) -> Read:
    return read_inputs(images, Target.for_model(model.config.data)._replace(crop=False))


def _steps(model: DiffusionModel, steps: int | None, default: int) -> int:
    steps = min(default, model.schedule.timesteps) if steps is None else steps
    check_whole("steps", steps, 2, model.schedule.timesteps)
    return steps


def _painted(masks: Inputs, image_sizes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """True where the model is to paint."""
    greys, mask_sizes = read_inputs(masks, Target(size, 1, colour_profiles=False))
    if np.mean((greys > 24) & (greys < 232)) > 0.5:
        raise UserError("The mask is mostly grey or coloured. Make it white where the model should paint, else black.")
    if len(greys) not in (1, len(image_sizes)):
        raise UserError(
            f"There are {len(greys)} masks for {len(image_sizes)} images. Give one mask, or one for each image."
        )
    for image, mask in zip(image_sizes, np.broadcast_to(mask_sizes, image_sizes.shape), strict=True):
        # The smaller of the two may have had each side rounded to a whole pixel.
        if abs(np.log(image[0] / image[1] * mask[1] / mask[0])) > max(0.01, 1 / min(*image, *mask)):
            raise UserError(
                f"The mask is {mask[0]}x{mask[1]} and its image is {image[0]}x{image[1]}, so they would be cropped "
                "differently. Give a mask with the image's proportions."
            )
    painted = greys >= MASK_THRESHOLD
    if not painted.any() or painted.all():
        raise UserError(
            f"The mask is all {'white' if painted.any() else 'black'} once cropped and resized like the image. Make it "
            "white (255, or true) where the model should paint and black elsewhere."
        )
    return painted
