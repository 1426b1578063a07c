"""A model as a checkpoint to pass on: one set of weights, and nothing that is particular to its machine."""

from ddpm.config import Config, load_config
from ddpm.config.reading import flatten
from ddpm.config.schema import SAMPLER_NAMES
from ddpm.data.opening import is_path
from ddpm.formats import checkpoints
from ddpm.model import DiffusionModel


def write(path: str, model: DiffusionModel) -> None:
    settings, defaults = (flatten(config.model_dump()) for config in (model.config, Config()))
    local = ["data.tfds_dir", "sample.batch_size"]
    local += [key for key in ("data.source", "data.validation") if settings[key] and is_path(settings[key])]
    local += [key for key in ("sample.sampler", "evaluate.sampler") if settings[key] not in SAMPLER_NAMES]
    local += ["evaluate.features"] * (settings["evaluate.features"] != "dinov2")
    config = load_config(model.config, {key: defaults[key] for key in local})
    weights, notes = {"ema": model.unet.named_weights()}, {"weights": model.origin.weights}
    checkpoints.write(path, model.origin.step or 0, config, weights, notes)
