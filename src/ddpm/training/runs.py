"""Setting a run up: from the user's settings to its images, model, objective and trainer."""

import contextlib
from collections.abc import Sequence

import numpy as np

from ddpm.config import Config, load_config
from ddpm.data.opening import located, training_images
from ddpm.data.values import Values
from ddpm.diffusion.losses import Loss, denoising_loss
from ddpm.errors import UserError, option
from ddpm.formats import checkpoints, loading
from ddpm.formats.stored import Stored
from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.networks import building
from ddpm.system import distribute, progress
from ddpm.training import resuming
from ddpm.training import workdir as folder
from ddpm.training.callbacks import Callback
from ddpm.training.evaluating import make_evaluator
from ddpm.training.forecast import Forecast, forecast
from ddpm.training.gradients import check_batch
from ddpm.training.objectives import Denoising
from ddpm.training.step import TrainStep
from ddpm.training.trainer import Trainer
from ddpm.training.warm_start import inherit, warm_start


def train(
    config: Config,
    workdir: str,
    strategy: distribute.Strategy,
    array: np.ndarray | None,
    init_from: files.PathLike | None,
    network: building.Network | None,
    loss: Loss | None,
    callbacks: Sequence[Callback],
    profile: bool,
    dry_run: bool,
) -> DiffusionModel | Forecast:
    """An `array` stands in for `data.source`."""
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError(f"{option.callbacks} must be a list of instances of ddpm.Callback's subclasses.")
    if distribute.is_chief(strategy):
        files.check_writable(workdir)
    folder.check(workdir, [config.data.source if array is None else None, config.data.validation])
    config = load_config(config, building.describe(network) if network is not None else {})
    config = load_config(config, {"train.loss": building.name_of(loss)} if loss else {})
    config, stored, initial = _settled(config, workdir, init_from)
    loss = loss or (building.registered(config.train.loss, "loss") if config.train.loss else denoising_loss)
    check_batch(config, strategy)  # before the images are decoded, which may take hours

    images = training_images(config.data, array)
    config = resuming.with_values(config, images)
    images.values = Values.of(config.data)
    progress.say(f"Data: {images.summary()}")
    if array is not None:
        config = load_config(config, {"data.source": folder.array_path(workdir, array)})
    config = resuming.with_classes(config, images, stored)
    origin = None if init_from is None else files.normalise(init_from)
    origin = files.absolute(origin) if origin and files.exists(origin) else origin
    with folder.sole_trainer(workdir) if distribute.is_chief(strategy) and not dry_run else contextlib.nullcontext():
        with strategy.scope():
            model = DiffusionModel(config, network)
        if initial:
            warm_start(model, initial)
        step, evaluator = TrainStep(model, Denoising(model, loss)), make_evaluator(config, images, strategy)
        trainer = Trainer(step, images, workdir, evaluator, origin, callbacks)
        if dry_run:
            return forecast(trainer)
        if array is not None and trainer.is_chief:
            folder.keep_array(str(config.data.source), array)
        return trainer.train(profile)


def _settled(
    config: Config, workdir: str, init_from: files.PathLike | None
) -> tuple[Config, Config | None, Stored | None]:
    """The run's full settings, those of its checkpoint if it resumes, and otherwise any model that it starts from."""
    stored, initial = None, None
    if earlier := checkpoints.finished(workdir):
        stored = checkpoints.use_newest(earlier, lambda found: found.config, quietly=True)
        config = resuming.read_as_before(config, stored)
        if init_from is not None or config.train.fine_tune:
            config = inherit(config, stored)
    elif init_from is not None:
        sized = "image_size" in config.data.model_fields_set
        initial = loading.read(init_from, image_size=config.data.image_size if sized else None)
        config = inherit(config, initial.config)
    elif config.train.fine_tune:
        raise UserError(
            f"This config fine-tunes a model. Name one with {option.init_from}, such as google/ddpm-cifar10-32."
        )
    paths = {"data.source": config.data.source, "data.validation": config.data.validation}
    paths = {key: located(path) for key, path in paths.items() if path}
    if config.data.tfds_dir:
        paths["data.tfds_dir"] = files.absolute(files.normalise(config.data.tfds_dir))
    return load_config(config, paths), stored, initial
