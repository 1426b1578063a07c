"""The real images that a model is compared with, and their labels."""

import numpy as np

from ddpm import files, progress
from ddpm.config import Config
from ddpm.data.decoded import ImageSet
from ddpm.data.opening import is_path, load_images
from ddpm.errors import UserError
from ddpm.evaluation import statistics
from ddpm.images.reading import Target
from ddpm.labels import renumbered
from ddpm.model import DiffusionModel


def load_references(
    config: Config, reference: str | None = None, validation: str | None = None, loaded: ImageSet | None = None
) -> tuple[ImageSet | str | None, ImageSet | None]:
    """The given sets in the model's shape; with no `reference`, those of its config. A `str` is a statistics file."""
    data, target = config.data, Target(config.data.image_size, config.data.channels)

    def load(name: str, split: str, or_whole: bool = False) -> ImageSet:
        images = load_images(name, target, split, data.tfds_dir, or_whole)
        if images.skipped:
            progress.say(f"{images.name}: {images.summary()}")
        return images

    own, given = reference is None, validation or (data.validation if reference is None else None)
    reference = reference or data.source
    if own and reference and is_path(reference) and "*" not in reference and not files.exists(reference):
        progress.say(f"The run's own images are no longer at {reference}")
        reference = None
    real: ImageSet | str | None = reference and files.normalise(reference)
    if reference and not statistics.is_statistics_file(files.normalise(reference)):
        real = loaded or load(reference, data.split if own else "train")
    held_out = None
    if given:
        held_out = load(given, (own and data.validation_split) or "test", or_whole=True)
    elif own and data.validation_split and isinstance(real, ImageSet):
        if real.split:
            held_out = load(str(reference), data.validation_split)
        else:
            progress.say(f"There is no validation set, as {real.name} has no split '{data.validation_split}'")
    if held_out and isinstance(real, ImageSet) and held_out.digest == real.digest:
        raise UserError("The validation images are the reference images. Give other ones as the validation set.")
    return real, held_out


def labels_of(images: ImageSet | str | None, model: DiffusionModel) -> np.ndarray | None:
    """As the model numbers them, if both have classes."""
    if not (model.config.model.conditional and isinstance(images, ImageSet) and images.labels is not None):
        return None
    classes, data = model.config.model.classes, model.config.data
    # Another set may number the same classes otherwise, so only the run's own can be matched without names.
    own = f"{images.name}/".startswith(tuple(f"{name}/" for name in (data.source, data.validation) if name))
    if own or {images.classes[number] for number in np.unique(images.labels)} <= set(classes):
        return renumbered(images.labels, images.classes, classes)
    progress.say(f"The classes of {images.name} are not named as this model's are, so its labels are left aside")
    return None
