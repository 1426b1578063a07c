"""Our own format as a whole model: read from a run or a checkpoint, or written as an export."""

import os
from typing import Any

from ddpm.config import Config, load_config
from ddpm.config.reading import flatten
from ddpm.config.schema import SAMPLER_NAMES
from ddpm.data.opening import is_path
from ddpm.formats import checkpoints
from ddpm.formats.stored import Stored, Weights
from ddpm.io import files
from ddpm.model import DiffusionModel, Origin

FILES, SIGNATURE = ("checkpoint.json", "ema.safetensors"), b'"weights":'


def find(path: str) -> list[str]:
    """The checkpoints that the path may mean, oldest first."""
    parent, name = os.path.split(path)
    if checkpoints.is_checkpoint(path):
        return [path]
    if name == checkpoints.MANIFEST and files.exists(path):
        return [parent or "."]
    return checkpoints.finished(checkpoints.enclosing_run(path) or path)


def read(found: list[str], weights: Weights, image_size: Any = None) -> Stored:
    return checkpoints.use_newest(found, lambda checkpoint: from_checkpoint(checkpoint, weights))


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


def write(path: str, model: DiffusionModel) -> None:
    """One set of weights, and nothing that is particular to this machine."""
    settings, defaults = (flatten(config.model_dump()) for config in (model.config, Config()))
    local = ["data.tfds_dir", "data.stream", "sample.batch_size"]
    local += [key for key in ("data.source", "data.validation") if settings[key] and is_path(settings[key])]
    local += [key for key in ("sample.sampler", "evaluate.sampler") if settings[key] not in SAMPLER_NAMES]
    local += ["evaluate.features"] * (settings["evaluate.features"] != "dinov2")
    config = load_config(model.config, {key: defaults[key] for key in local})
    weights, notes = {"ema": model.named_weights()}, {"weights": model.origin.weights}
    checkpoints.write(path, model.origin.step or 0, config, weights, notes)
