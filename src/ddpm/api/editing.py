"""`ddpm.vary`, `ddpm.inpaint`, `ddpm.interpolate` and `ddpm.invert`.

Input images are files, data sources, Pillow images or arrays. Results are NHWC in the type and units of the model's
data, and are also written to `out` if given.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from ddpm.api import deferred
from ddpm.api.models import loaded
from ddpm.config.schema import MAX_SAMPLES
from ddpm.data import writing
from ddpm.data.labels import Labels
from ddpm.errors import check_seed, check_whole
from ddpm.io import files

if TYPE_CHECKING:
    from ddpm.data.inputs import Input, Inputs
    from ddpm.model import DiffusionModel
    from ddpm.sampling.editing import Edit


class EditOptions(TypedDict, total=False):
    seed: int
    labels: Labels | None
    out: files.PathLike | None
    overwrite: bool


def vary(
    model: DiffusionModel,
    images: Inputs,
    strength: float = 0.4,
    num: int = 1,
    *,
    sampler: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    **options: Unpack[EditOptions],
) -> np.ndarray:
    """`num` variations of each image: noise it to t = strength * T, and sample from there (Meng et al. 2022)."""
    return _edit(model, num, guidance=guidance, **options).vary(images, strength, sampler, steps)


def inpaint(
    model: DiffusionModel,
    images: Inputs,
    mask: Inputs,
    num: int = 1,
    *,
    steps: int | None = None,
    visits: int = 4,
    guidance: float | None = None,
    **options: Unpack[EditOptions],
) -> np.ndarray:
    """`num` versions of each image, painted anew where `mask` is white or true. There is one mask, or one an image."""
    return _edit(model, num, guidance=guidance, **options).inpaint(images, mask, steps, visits)


def interpolate(
    model: DiffusionModel,
    first: Input,
    second: Input,
    num: int = 9,
    time: int | None = None,
    *,
    steps: int | None = None,
    **options: Unpack[EditOptions],
) -> np.ndarray:
    """`num` images from `first` to `second`: between their inverted noises or, as in the paper, their x at `time`."""
    check_whole("num", num, 2, MAX_SAMPLES)
    return _edit(model, num, guidance=1.0, **options).interpolate(first, second, time, steps)


def invert(
    model: DiffusionModel,
    images: Inputs,
    steps: int | None = None,
    *,
    labels: Labels | None = None,
    guidance: float | None = None,
) -> np.ndarray:
    """The noises, float32 NHWC, from which `ddpm.sample` draws these images, given the same labels and guidance."""
    return deferred.editing.invert(loaded(model), images, steps, labels, guidance)


def _edit(
    model: DiffusionModel,
    num: int,
    seed: int = 0,
    out: files.PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Edit:
    check_whole("num", num, 1, MAX_SAMPLES)
    check_seed(seed)
    if (path := None if out is None else files.normalise(out)) is not None:
        writing.check_output(path, overwrite)
    model = loaded(model)
    return deferred.editing.Edit(model, num, seed, path, overwrite, **options)
