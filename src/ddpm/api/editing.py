"""`ddpm.vary`, `ddpm.inpaint`, `ddpm.interpolate` and `ddpm.invert`.

Input images are files, data sources, Pillow images or uint8 arrays. Results are uint8 NHWC, and are also written to
`out` if given.
"""

from __future__ import annotations

import contextlib
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpm.api.models import check_model
from ddpm.config.schema import MAX_SAMPLES
from ddpm.data import writing
from ddpm.data.labels import Labels, class_numbers
from ddpm.data.pictures import Target
from ddpm.errors import UserError, check_seed, check_whole
from ddpm.io import files

if TYPE_CHECKING:
    from ddpm.data.inputs import Input, Inputs
    from ddpm.model import DiffusionModel
    from ddpm.sampling.plan import Plan

INVERSION_STEPS, INPAINTING_STEPS, MAX_VISITS = 60, 40, 100
# A pixel of the resized mask counts as white from this grey up, so that thin strokes survive shrinking.
MASK_THRESHOLD = 64
NOISED_AT_ONCE = 64


def vary(
    model: DiffusionModel,
    images: Inputs,
    strength: float = 0.4,
    num: int = 1,
    *,
    sampler: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    labels: Labels | None = None,
    guidance: float | None = None,
    out: files.PathLike | None = None,
    overwrite: bool = False,
) -> np.ndarray:
    """`num` variations of each image: noise it to t = strength * T, and sample from there (Meng et al. 2022)."""
    from ddpm.sampling.choosing import make_plan

    if not 0 < strength <= 1:
        raise UserError(f"--strength must be above 0 and at most 1, not {strength}.")
    edit = _Edit(model, num, seed, labels, guidance, out, overwrite)
    start = max(1, round(strength * model.schedule.timesteps) - 1)
    plan = make_plan(model, sampler, steps, guidance=edit.guidance, start=start)
    x0 = edit.repeated(edit.read(images)[0])
    return edit.finish(plan, edit.noised(x0, plan, edit.noise_numbers))


def inpaint(
    model: DiffusionModel,
    images: Inputs,
    mask: Inputs,
    num: int = 1,
    *,
    steps: int | None = None,
    visits: int = 4,
    seed: int = 0,
    labels: Labels | None = None,
    guidance: float | None = None,
    out: files.PathLike | None = None,
    overwrite: bool = False,
) -> np.ndarray:
    """`num` versions of each image, painted anew where `mask` is white or true. There is one mask, or one an image."""
    from ddpm.data.inputs import listed, read_inputs
    from ddpm.sampling.choosing import checked_guidance
    from ddpm.sampling.editing import repainting

    edit = _Edit(model, num, seed, labels, guidance, out, overwrite)
    steps = _steps(model, steps, INPAINTING_STEPS)
    check_whole("visits", visits, 1, MAX_VISITS)
    x0, sizes = edit.read(images)
    masks = listed(mask)
    edit.inputs += masks
    greys, mask_sizes = read_inputs(masks, Target(model.config.data.image_size, 1, colour_profiles=False))
    if np.mean((greys > 24) & (greys < 232)) > 0.5:
        raise UserError("The mask is mostly grey or coloured. Make it white where the model should paint, else black.")
    free = greys >= MASK_THRESHOLD
    if len(free) not in (1, len(x0)):
        raise UserError(f"There are {len(free)} masks for {len(x0)} images. Give one mask, or one for each image.")
    for size, mask_size in zip(sizes, np.broadcast_to(mask_sizes, sizes.shape), strict=True):
        # The smaller of the two may have had each side rounded to a whole pixel.
        if abs(np.log(size[0] / size[1] * mask_size[1] / mask_size[0])) > max(0.01, 1 / min(*size, *mask_size)):
            raise UserError(
                f"The mask is {mask_size[0]}x{mask_size[1]} and its image is {size[0]}x{size[1]}, so they would be "
                "cropped differently. Give a mask with the image's proportions."
            )
    if not free.any() or free.all():
        raise UserError(
            f"The mask is all {'white' if free.any() else 'black'} once cropped and resized like the image. Make it "
            "white (255, or true) where the model should paint and black elsewhere."
        )
    plan = repainting(model.schedule, steps, visits, checked_guidance(model, edit.guidance))
    return edit.finish(plan, known=edit.repeated(np.where(free, np.float32(np.nan), x0)))


def interpolate(
    model: DiffusionModel,
    first: Input,
    second: Input,
    num: int = 9,
    time: int | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    labels: Labels | None = None,
    out: files.PathLike | None = None,
    overwrite: bool = False,
) -> np.ndarray:
    """`num` images from `first` to `second`: between their inverted noises or, as in the paper, their x at `time`."""
    from ddpm.sampling.choosing import make_plan
    from ddpm.sampling.editing import slerp

    check_whole("num", num, 2, MAX_SAMPLES)
    edit = _Edit(model, num, seed, labels, 1.0, out, overwrite)
    ends, shares = edit.read([first, second])[0], np.linspace(0, 1, num, dtype=np.float32)
    if len(ends) != 2:
        raise UserError(f"Interpolation takes two images, not {len(ends)}.")
    if edit.labels is not None and len(edit.labels) > 1:
        raise UserError("Interpolation takes one label, for both images.")
    x0 = edit.repeated(ends[:1])
    if time is None:
        steps = _steps(model, steps, INVERSION_STEPS)
        noises = _invert(model, ends, steps, edit.labels, 1.0)
        return edit.finish(make_plan(model, "adams", steps, "logsnr", 1.0), slerp(noises[0], noises[1], shares))
    check_whole("time", time, 1, model.schedule.timesteps - 1)
    plan = make_plan(model, "ancestral", _steps(model, steps, 100), "uniform", 1.0, start=time)
    mixed = x0 + np.multiply.outer(shares, ends[1] - ends[0])
    return edit.finish(plan, edit.noised(mixed, plan, np.full(num, edit.noise_numbers[0])), shared_rows=len(plan))


def invert(
    model: DiffusionModel,
    images: Inputs,
    steps: int | None = None,
    *,
    labels: Labels | None = None,
    guidance: float | None = None,
) -> np.ndarray:
    """The noises, float32 NHWC, from which `ddpm.sample` draws these images, given the same labels and guidance."""
    from ddpm.sampling.choosing import checked_guidance
    from ddpm.sampling.guidance import choose_labels

    check_model(model)
    x0, steps = _read(model, images)[0], _steps(model, steps, INVERSION_STEPS)
    return _invert(model, x0, steps, choose_labels(model, labels), checked_guidance(model, guidance))


class _Edit:
    """What the edits share: checking the request before the work, and running and writing it."""

    def __init__(
        self,
        model: DiffusionModel,
        num: int,
        seed: int,
        labels: Labels | None,
        guidance: float | None,
        out: files.PathLike | None,
        overwrite: bool,
    ) -> None:
        check_model(model)
        check_whole("num", num, 1, MAX_SAMPLES)
        check_seed(seed)
        self.model, self.num, self.seed = model, num, seed
        self.overwrite, self.inputs = overwrite, list[object](model.sources())
        self.path = None if out is None else files.normalise(out)
        # The input's class is not known, so without a label the model works as one that has no classes.
        classes = model.config.model.classes
        self.labels = None if labels is None else class_numbers(classes, labels)
        if labels is None:
            model.check_knows_no_label("Give --label")
        if classes and labels is None and guidance not in (None, 1):
            raise UserError("--guidance steers toward a class. Give --label too.")
        self.guidance = 1.0 if classes and labels is None else guidance

    def read(self, images: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The images as x0, and their own sizes.

        Each result's noise depends on its image as well as on the seed. Otherwise an image that was sampled or edited
        with the same seed would get the very noise that it was made from, which distorts it.
        """
        from ddpm.data.inputs import check_fits_in_memory, listed

        given = listed(images)
        self.inputs += given
        x0, sizes = _read(self.model, given)
        check_fits_in_memory(len(x0) * self.num, x0.shape[1:])
        checksums = np.array([zlib.crc32(image.tobytes(), place) for place, image in enumerate(x0)])
        self.noise_numbers = np.add.outer(checksums, np.arange(self.num)).ravel() % 2**31
        return x0, sizes

    def repeated(self, images: np.ndarray) -> np.ndarray:
        if self.path is not None:
            writing.check_size(self.path, len(images) * self.num, images.shape[1:])
        return np.repeat(images, self.num, axis=0)

    def noised(self, x0: np.ndarray, plan: Plan, examples: np.ndarray) -> np.ndarray:
        """x at the plan's first time."""
        from ddpm.diffusion.process import add_noise
        from ddpm.system import randomness

        x, keys = np.empty_like(x0), randomness.key(self.seed, randomness.Purpose.EDITING_NOISE, 0, examples)
        for part in (slice(first, first + NOISED_AT_ONCE) for first in range(0, len(x0), NOISED_AT_ONCE)):
            x[part] = add_noise(self.model.schedule, x0[part], plan.t[:1], randomness.normal(keys[part], x0.shape[1:]))
        return x

    def finish(self, plan: Plan, start: np.ndarray | None = None, **steering: Any) -> np.ndarray:
        from ddpm.sampling.executor import generate, to_pixels
        from ddpm.sampling.guidance import Steering
        from ddpm.system.distribute import is_chief

        count = len(steering["known"] if start is None else start)
        labels = None if self.labels is None else np.repeat(self.labels, self.num)  # in turn over the input images
        steered = Steering(labels, noise_numbers=self.noise_numbers, **steering)
        path, chief = self.path, is_chief(self.model.distribute_strategy)
        with (
            contextlib.nullcontext()
            if path is None
            else writing.claimed(path, count, self.overwrite, self.inputs, chief)
        ):
            batches = generate(self.model, plan, count, self.seed, start, steering=steered)
            images = np.concatenate([to_pixels(batch) for batch in batches])
            if path is not None and chief:
                writing.write_images(path, [images], count, columns=self.num if self.num > 1 else None)
        return images


def _read(model: DiffusionModel, images: Inputs) -> tuple[np.ndarray, np.ndarray]:
    from ddpm.data.inputs import read_inputs
    from ddpm.diffusion.process import from_pixels

    pixels, sizes = read_inputs(images, Target(model.config.data.image_size, model.config.data.channels))
    return from_pixels(pixels).numpy(), sizes


def _steps(model: DiffusionModel, steps: int | None, default: int) -> int:
    steps = min(default, model.schedule.timesteps) if steps is None else steps
    check_whole("steps", steps, 2, model.schedule.timesteps)
    return steps


def _invert(
    model: DiffusionModel, x0: np.ndarray, steps: int, labels: np.ndarray | None, guidance: float
) -> np.ndarray:
    from ddpm.sampling.choosing import kept_in_range
    from ddpm.sampling.editing import inversion
    from ddpm.sampling.executor import run_from
    from ddpm.sampling.guidance import Steering

    plan, x = inversion(model.schedule, steps, guidance), np.float32(model.schedule.alpha[0]) * x0
    return run_from(model, kept_in_range(model, plan), x, 0, Steering(labels))
