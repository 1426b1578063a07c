"""`ddpm.strategy` and `ddpm.load`."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from typing import TYPE_CHECKING, Any

from ddpm.config import load_config
from ddpm.errors import UserError, check_whole
from ddpm.io import files
from ddpm.system import progress
from ddpm.system import tpu as tpus
from ddpm.system.runtime import load_tensorflow

if TYPE_CHECKING:
    from ddpm.formats.stored import Weights
    from ddpm.model import DiffusionModel
    from ddpm.system.distribute import Strategy

MAX_CPU_REPLICAS = 64


def strategy(tpu: str | None = None, cpu_replicas: int | None = None, cores_per_replica: int = 1) -> Strategy:
    """The named TPU, else `cpu_replicas` parts of the CPU, else the `TF_CONFIG` cluster, the GPUs or the CPU."""
    if tpu is not None and cpu_replicas is not None:
        raise UserError("Give either --tpu or --cpu_replicas, not both.")
    if tpu == "":
        raise UserError("--tpu is empty. Give the TPU's name, or `local`.")
    if cpu_replicas is not None:
        check_whole("cpu_replicas", cpu_replicas, 1, MAX_CPU_REPLICAS)
    check_whole("cores_per_replica", cores_per_replica, 1, 4096)
    if cores_per_replica > 1 and not tpu:
        raise UserError("--cores_per_replica needs --tpu. Elsewhere, save memory with train.microbatch_size.")
    return _strategy(tpu, cpu_replicas, cores_per_replica)


@functools.cache
def _strategy(tpu: str | None, cpu_replicas: int | None, cores_per_replica: int) -> Strategy:
    address = tpus.prepare(tpu).address if tpu else None
    load_tensorflow()
    from ddpm.system.distribute import make_strategy

    return make_strategy(address, cpu_replicas, cores_per_replica)


def load(
    source: files.PathLike,
    weights: Weights = "ema",
    *,
    image_size: int | tuple[int, int] | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    strategy: Strategy | None = None,
) -> DiffusionModel:
    """A model from a run folder, one checkpoint, an export, a TF1 checkpoint, a diffusers folder or a Hub id."""
    strategy = strategy or _strategy(None, None, 1)
    from ddpm.formats import loading

    stored = loading.read(source, weights, image_size)
    given: dict[str, Any] = {"model.precision": precision, "sample.batch_size": batch_size}
    given["data.image_size"], own_size = image_size, stored.config.data.image_size
    stored.config = load_config(stored.config, {key: value for key, value in given.items() if value is not None})
    if stored.config.data.image_size != own_size:
        stored.origin = dataclasses.replace(stored.origin, data_digest=None)  # it holds at one size only
        progress.say(
            "This model was trained on {}x{} images. At {}x{} it draws fragments or textures at that scale, not "
            "resized pictures.".format(*own_size, *stored.config.data.image_size)
        )
    return loading.build(stored, strategy)


def check_model(model: object) -> None:
    if not hasattr(model, "unet"):
        raise UserError(f"The first argument is a model, not {reprlib.repr(model)}. Get one from ddpm.load.")
