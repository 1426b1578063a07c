"""From whatever names a model to its config and weights."""

import os
from typing import Any, get_args

from ddpm.errors import UserError, suggestion
from ddpm.formats import checkpoints, diffusers_model, tf1
from ddpm.formats.stored import Stored, Weights
from ddpm.io import files, hub
from ddpm.model import DiffusionModel, Origin
from ddpm.system.distribute import Strategy


def read(source: files.PathLike, weights: Weights = "ema", image_size: Any = None) -> Stored:
    """`image_size` serves only a model that doesn't record its own."""
    if weights not in get_args(Weights):
        raise UserError(f"There are no '{weights}' weights. {suggestion(str(weights), get_args(Weights))}")
    path = files.normalise(source)
    if ours := _our_checkpoints(path):
        return checkpoints.use_newest(ours, lambda found: from_checkpoint(found, weights))
    if prefix := tf1.find(path):
        return tf1.read(prefix, weights, image_size)
    if diffusers_model.is_pipeline(path):
        return diffusers_model.read(path, weights, image_size)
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


def from_checkpoint(checkpoint: checkpoints.Checkpoint, weights: Weights) -> Stored:
    path = files.absolute(checkpoint.path)
    run, folder = os.path.split(os.path.dirname(path))
    read_from = checkpoints.own_files(path)
    origin = (
        Origin(run, weights, checkpoint.step, run, checkpoint.notes.get("data_digest"), read_from)
        if folder in (checkpoints.FOLDER, checkpoints.SNAPSHOTS)
        else Origin(path, checkpoint.notes.get("weights", weights), checkpoint.step, files=read_from)
    )
    return Stored(checkpoint.config, checkpoint.read(weights), origin)


def is_foreign(path: str) -> bool:
    """Whether another program's model lies there."""
    return bool(tf1.find(path)) or files.exists(os.path.join(path, "model_index.json"))


def build(stored: Stored, strategy: Strategy) -> DiffusionModel:
    with strategy.scope():
        model = DiffusionModel(stored.config)
    model.assign_weights(stored.weights)
    model.origin = stored.origin
    return model


def _our_checkpoints(path: str) -> list[str]:
    parent, name = os.path.split(path)
    if checkpoints.is_checkpoint(path):
        return [path]
    if name == checkpoints.MANIFEST and files.exists(path):
        return [parent or "."]
    return checkpoints.finished(checkpoints.enclosing_run(path) or path)
