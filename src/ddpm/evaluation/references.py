"""The real images that a model is compared with, and their labels."""

from typing import NamedTuple

import numpy as np

from ddpm.config import Config, DataConfig
from ddpm.data.image_set import ImageSet
from ddpm.data.labels import NO_LABEL, places_by_name, renumbered
from ddpm.data.opening import Images, is_path, load_images, training_images
from ddpm.data.splits import ALL, AmbiguousSplits
from ddpm.data.targets import Target
from ddpm.diffusion.conditions import Conditions
from ddpm.errors import UserError
from ddpm.evaluation import statistics
from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.system import progress


class References(NamedTuple):
    reference: ImageSet | str | None
    """A `str` is a file of statistics."""
    validation: ImageSet | None = None
    validation_in_training: int | None = None
    """How many of the validation images are training images too, where that can be told."""


def load_references(
    config: Config,
    reference: Images | None = None,
    validation: Images | None = None,
    loaded: ImageSet | None = None,
    digest: str | None = None,
) -> References:
    """The given sets in the model's shape; with no `reference`, those of its config.

    `loaded` is the run's training set, and `digest` that set's digest when the model was trained.
    """
    data = config.data.settled
    target, own_target = Target.for_model(data), Target.of(data)

    def described(images: ImageSet) -> ImageSet:
        if images.skipped or (images.left_out and reference is not None):
            progress.say(f"{images.name}: {images.summary()}")
        return images

    def load(images: Images, target: Target, split: str, or_whole: bool = False) -> ImageSet:
        return described(load_images(images, target, split, data.tfds_dir, or_whole, has_range=True))

    real: ImageSet | str | None = loaded
    if reference is not None:
        real = statistics_file(reference) or load(reference, target, "train")
    elif not loaded and data.source and _is_gone(data.source):
        progress.say(f"The run's own images are no longer at {data.source}")
    elif not loaded and data.source:
        real = described(_trained_on(data, digest))

    held_out = None
    if validation is not None:
        held_out = load(validation, own_target, (reference is None and data.validation_split) or "test", or_whole=True)
    elif reference is None and data.validation:
        held_out = load(data.validation, own_target, data.validation_split or "test", or_whole=True)
    elif reference is None and data.validation_split and isinstance(real, ImageSet):
        if real.split:
            held_out = load(str(data.source), own_target, data.validation_split)
        else:
            progress.say(f"There is no validation set, as {real.name} has no split '{data.validation_split}'")
    if not held_out:
        return References(real)
    if isinstance(real, ImageSet) and held_out.digest == real.digest:
        raise UserError("The validation images are the reference images. Give other ones as the validation set.")
    # A public data set is not downloaded just for this count. The reference then stands for the training images.
    at_hand = data.source and (
        data.source.startswith("packaged:") or (is_path(data.source) and not _is_gone(data.source))
    )
    training = _trained_on(data, digest) if reference is not None and at_hand else real
    return References(real, held_out, training.count_among(held_out) if isinstance(training, ImageSet) else None)


def _trained_on(data: DataConfig, digest: str | None) -> ImageSet:
    """A stored run may have read a whole folder, held-out images and all. Its digest tells."""

    def whole() -> ImageSet | None:
        if not (digest and files.is_folder(str(data.source))):
            return None
        images = training_images(data.model_copy(update={"split": ALL, "validation": None}))
        return images if digest.startswith(images.digest) else None

    try:
        images = training_images(data)
    except AmbiguousSplits:
        if found := whole():
            return found
        raise
    return images if not images.left_out or (digest or "").startswith(images.digest) else whole() or images


def statistics_file(reference: Images) -> str | None:
    path = None if isinstance(reference, np.ndarray) else files.normalise(reference)
    return path if path and statistics.is_statistics_file(path) else None


def _is_gone(source: str) -> bool:
    return is_path(source) and "*" not in source and not files.exists(source)


def conditions_of(images: ImageSet | str | None, model: DiffusionModel) -> Conditions:
    """The images' labels as the model numbers them, if both have classes."""
    if not (model.config.model.conditional and isinstance(images, ImageSet) and images.labels is not None):
        return {}
    classes, data = model.config.model.classes, model.config.data
    # Another set may number the same classes otherwise, so only the run's own can be matched without names.
    own = f"{images.name}/".startswith(tuple(f"{name}/" for name in (data.source, data.validation) if name))
    if own or NO_LABEL not in places_by_name(classes, images.present_classes()):
        return {"labels": renumbered(images.labels, images.classes, classes)}
    progress.say(f"The classes of {images.name} are not named as this model's are, so its labels are left aside")
    return {}
