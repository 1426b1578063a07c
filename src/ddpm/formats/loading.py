"""From whatever names a model to its config and weights."""

import dataclasses
import os
from typing import Any, get_args

from ddpm.config import load_config
from ddpm.errors import UserError, suggestion
from ddpm.formats import diffusers_model, native, tf1
from ddpm.formats.stored import Stored, Weights
from ddpm.io import files, hub
from ddpm.model import DiffusionModel
from ddpm.networks.building import Network
from ddpm.system import distribute, progress

# Each has `find(path)`, which is true for a path that it reads, and `read(found, weights, image_size)`.
READERS: list[Any] = [native, tf1, diffusers_model]


def read(source: files.PathLike, weights: Weights = "ema", image_size: Any = None) -> Stored:
    """`image_size` serves only a model that doesn't record its own."""
    if weights not in get_args(Weights):
        raise UserError(f"There are no '{weights}' weights. {suggestion(str(weights), get_args(Weights))}")
    path = files.normalise(source)
    for reader in READERS:
        if found := reader.find(path):
            return reader.read(found, weights, image_size)
    if files.exists(os.path.join(path, "saved_model.pb")):
        raise UserError(f"'{path}' is a SavedModel, for tf.saved_model.load. Give the model that it was exported from.")
    if files.exists(path):
        raise UserError(
            f"'{path}' holds no model. Give a run folder that has saved a checkpoint, a TF1 checkpoint, or a "
            "diffusers folder, rather than one of their files."
        )
    if isinstance(source, str) and hub.could_be_id(path):
        return diffusers_model.read(path, weights, image_size, from_hub=True)
    raise UserError(f"There is no file or folder '{path}'. Give a run folder, a checkpoint or a Hub id.")


def is_foreign(path: str) -> bool:
    """Whether another program's model lies there."""
    return bool(tf1.find(path)) or files.exists(os.path.join(path, "model_index.json"))


def build(
    stored: Stored, strategy: distribute.Strategy, network: Network | None = None, changes: dict[str, Any] | None = None
) -> DiffusionModel:
    """`changes` are to its settings. Those that are None are passed over."""
    config = load_config(stored.config, {key: value for key, value in (changes or {}).items() if value is not None})
    with strategy.scope():
        model = DiffusionModel(config, network)
    model.assign_weights(stored.weights)
    model.origin = stored.origin
    if (size := config.data.image_size) != (own_size := stored.config.data.image_size):
        model.origin = dataclasses.replace(stored.origin, data_digest=None)  # it holds at one size only
        progress.say(
            f"This model was trained on {own_size[0]}x{own_size[1]} images. At {size[0]}x{size[1]} it draws "
            "fragments or textures at that scale, not resized pictures."
        )
    return model
