"""`ddpm.train`."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import numpy as np

from ddpm.api import models
from ddpm.api.data import Images
from ddpm.config import Config, load_config
from ddpm.config.reading import ConfigSource, Overrides
from ddpm.errors import UserError
from ddpm.io import files
from ddpm.system import progress

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel
    from ddpm.system.distribute import Strategy


def train(
    config: ConfigSource,
    workdir: files.PathLike | None = None,
    *,
    data: Images | None = None,
    init_from: files.PathLike | None = None,
    overrides: Overrides = (),
    profile: bool = False,
    strategy: Strategy | None = None,
) -> DiffusionModel:
    """Train, or resume the run in `workdir`, and return the model with its averaged weights."""
    settings, workdir = plan_run(config, workdir, data, overrides)
    strategy = strategy or models.strategy()
    from ddpm.data.opening import located, training_images
    from ddpm.formats import checkpoints, loading
    from ddpm.system.distribute import is_chief
    from ddpm.training import resuming
    from ddpm.training import workdir as folder
    from ddpm.training.evaluating import make_evaluator
    from ddpm.training.gradients import check_batch
    from ddpm.training.trainer import Trainer
    from ddpm.training.warm_start import inherit

    array = data if isinstance(data, np.ndarray) else None
    folder.check(workdir, [settings.data.source if array is None else None, settings.data.validation])
    initial, origin = None, None if init_from is None else files.normalise(init_from)
    origin = files.absolute(origin) if origin and files.exists(origin) else origin
    stored = None
    if earlier := checkpoints.finished(workdir):
        stored = checkpoints.use_newest(earlier, lambda found: found.config, quietly=True)
        settings = resuming.read_as_before(settings, stored)
        if init_from is not None or settings.train.fine_tune:
            settings = inherit(settings, stored)
    elif init_from is not None:
        sized = "image_size" in settings.data.model_fields_set
        initial = loading.read(init_from, image_size=settings.data.image_size if sized else None)
        settings = inherit(settings, initial.config)
    elif settings.train.fine_tune:
        raise UserError("This config fine-tunes a model. Name one with --init_from, such as google/ddpm-cifar10-32.")
    check_batch(settings, strategy)  # before the images are decoded, which may take hours

    paths = {"data.source": settings.data.source, "data.validation": settings.data.validation}
    settings = load_config(settings, {key: located(path) for key, path in paths.items() if path})
    if settings.data.tfds_dir:
        settings = load_config(settings, {"data.tfds_dir": files.absolute(files.normalise(settings.data.tfds_dir))})
    images = training_images(settings.data, array)
    progress.say(f"Data: {images.summary()}")
    if array is not None:
        settings = load_config(settings, {"data.source": folder.array_path(workdir, array)})
    settings = resuming.with_classes(settings, images, stored)
    with folder.sole_trainer(workdir) if is_chief(strategy) else contextlib.nullcontext():
        evaluator = make_evaluator(settings, images, strategy)
        trainer = Trainer(settings, images, workdir, strategy, evaluator, origin, initial)
        if array is not None and is_chief(strategy):
            folder.keep_array(str(settings.data.source), array)
        return trainer.train(profile)


def plan_run(
    config: ConfigSource, workdir: files.PathLike | None, data: Images | None, overrides: Overrides
) -> tuple[Config, str]:
    """A training run's checked settings and its folder."""
    settings = load_config(config, overrides)
    if data is not None and not isinstance(data, np.ndarray):
        settings = load_config(settings, {"data.source": files.normalise(data)})
    if not settings.data.source and not isinstance(data, np.ndarray):
        raise UserError("There are no images to train on. Give --data, or set data.source.")
    if workdir is None:
        if isinstance(config, Config | dict):
            raise UserError("Give a workdir: only a config file or preset has a name to call the run by.")
        workdir = os.path.join("runs", os.path.splitext(os.path.basename(config))[0])
    if not (folder := files.normalise(workdir)):
        raise UserError("--workdir is empty. Name a folder, or leave the flag out.")
    files.check_writable(folder)
    return settings, folder
