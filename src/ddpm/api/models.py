"""`ddpm.strategy`, `ddpm.load` and `ddpm.export`."""

from __future__ import annotations

import functools
import reprlib
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from ddpm.api import deferred
from ddpm.errors import UserError, check_whole, option
from ddpm.io import files
from ddpm.system import tpu as tpus

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel
    from ddpm.networks.building import Network
    from ddpm.system.distribute import Strategy

MAX_CPU_REPLICAS = 64


class SamplerOptions(TypedDict, total=False):
    """The options that choose a sampler. Each is the model's own or the sampler's own unless it is given."""

    sampler: files.PathLike | None
    steps: int | None
    grid: str | None
    guidance: float | None


def strategy(tpu: str | None = None, cpu_replicas: int | None = None, cores_per_replica: int = 1) -> Strategy:
    """The named TPU, else `cpu_replicas` parts of the CPU, else the `TF_CONFIG` cluster, the GPUs or the CPU."""
    if tpu is not None and cpu_replicas is not None:
        raise UserError(f"Give either {option.tpu} or {option.cpu_replicas}, not both.")
    if tpu == "":
        raise UserError(f"{option.tpu} is empty. Give the TPU's name, or `local`.")
    if cpu_replicas is not None:
        check_whole("cpu_replicas", cpu_replicas, 1, MAX_CPU_REPLICAS)
    check_whole("cores_per_replica", cores_per_replica, 1, 4096)
    if cores_per_replica > 1 and not tpu:
        raise UserError(
            f"{option.cores_per_replica} needs {option.tpu}. Elsewhere, save memory with train.microbatch_size."
        )
    return _strategy(tpu, cpu_replicas, cores_per_replica)


@functools.cache
def _strategy(tpu: str | None, cpu_replicas: int | None, cores_per_replica: int) -> Strategy:
    address = tpus.prepare(tpu).address if tpu else None
    return deferred.strategies.make_strategy(address, cpu_replicas, cores_per_replica)


def load(
    source: files.PathLike,
    weights: Literal["ema", "raw"] = "ema",
    *,
    image_size: int | tuple[int, int] | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    network: Network | None = None,
    strategy: Strategy | None = None,
) -> DiffusionModel:
    """A model from a run folder, one checkpoint, an export, a TF1 checkpoint, a diffusers folder or a Hub id.

    `network` is the class or function of your own network, unless that is in Keras's registry.
    """
    strategy = chosen(strategy)
    changes = {"data.image_size": image_size, "model.precision": precision, "sample.batch_size": batch_size}
    return deferred.loading.build(deferred.loading.read(source, weights, image_size), strategy, network, changes)


def export(
    model: DiffusionModel,
    out: files.PathLike,
    format: str = "ddpm",
    *,
    overwrite: bool = False,
    **sampler: Unpack[SamplerOptions],
) -> None:
    """Write the model to the folder `out`. The sampler's options are for a `saved_model`, which has one built in."""
    request = files.normalise(out), format, overwrite, given(sampler)
    deferred.exporting.check(*request)
    deferred.exporting.write(loaded(model), *request)


def given(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


# The command line passes a model or strategy as a `functools.partial` that makes it, so that its other options can be
# checked first.


def chosen(given: Any) -> Strategy:
    return given() if isinstance(given, functools.partial) else given or strategy()


def loaded(model: Any) -> DiffusionModel:
    model = model() if isinstance(model, functools.partial) else model
    if not isinstance(model, deferred.model.DiffusionModel):
        raise UserError(f"The first argument is a model, not {reprlib.repr(model)}. Get one from ddpm.load.")
    return model
