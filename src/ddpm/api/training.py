"""`ddpm.train`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpm.api import deferred
from ddpm.api.data import Images
from ddpm.api.models import chosen
from ddpm.config import Config, load_config
from ddpm.config.reading import ConfigSource, Overrides
from ddpm.errors import UserError, option
from ddpm.io import files
from ddpm.training.callbacks import Callback

if TYPE_CHECKING:
    from ddpm.diffusion.losses import Loss
    from ddpm.networks.building import Network
    from ddpm.system.distribute import Strategy


def train(
    config: ConfigSource,
    workdir: files.PathLike | None = None,
    *,
    data: Images | None = None,
    init_from: files.PathLike | None = None,
    overrides: Overrides = (),
    network: Network | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    profile: bool = False,
    dry_run: bool = False,
    strategy: Strategy | None = None,
) -> Any:
    """Train, or resume the run in `workdir`, and return the model with its averaged weights.

    docs/extending.md explains `network`, `loss` and `callbacks`. With `dry_run` it takes only a few steps, writes
    nothing, and returns a forecast of the run's time, memory and disk.
    """
    settings, array = load_config(config, overrides), data if isinstance(data, np.ndarray) else None
    if data is not None and not isinstance(data, np.ndarray):
        settings = load_config(settings, {"data.source": files.normalise(data)})
    if not settings.data.source and array is None:
        raise UserError(f"There are no images to train on. Give {option.data}, or set data.source.")
    if not files.is_remote(folder := run_folder(config, workdir)):  # a URL is checked once TensorFlow has loaded
        files.check_writable(folder)
    strategy = chosen(strategy)
    return deferred.runs.train(settings, folder, strategy, array, init_from, network, loss, callbacks, profile, dry_run)


def run_folder(config: ConfigSource, workdir: files.PathLike | None) -> str:
    if workdir is None:
        if isinstance(config, Config | dict):
            raise UserError(f"Give {option.workdir}: only a config file or preset has a name to call the run by.")
        workdir = os.path.join("runs", os.path.splitext(os.path.basename(config))[0])
    if not (folder := files.normalise(workdir)):
        raise UserError(f"{option.workdir} is empty. Name a folder, or leave it out.")
    return folder
