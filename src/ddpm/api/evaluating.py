"""`ddpm.evaluate` and `ddpm.watch`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ddpm.api import deferred
from ddpm.api.data import Images, image_target
from ddpm.api.models import SamplerOptions, chosen, given, loaded
from ddpm.config import Config, load_config
from ddpm.errors import UserError, named, option
from ddpm.io import files

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel
    from ddpm.networks.building import Network
    from ddpm.system.distribute import Strategy


def evaluate(
    model: DiffusionModel | None = None,
    metrics: str | Sequence[str] | None = None,
    reference: Images | None = None,
    *,
    samples: Images | None = None,
    validation: Images | None = None,
    image_size: int | tuple[int, int] | None = None,
    out: files.PathLike | Literal[True] | None = None,
    save_stats: files.PathLike | None = None,
    overwrite: bool = False,
    strategy: Strategy | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model, or the images in `samples`. `settings` are those of the config's `evaluate` section.

    Pictures, JSON and TensorBoard events go to the folder `out`; if that is True, to the model's run, if it has one.
    A model's results that are already there are returned, unless `overwrite`.
    """
    settings = _checked(metrics, settings)
    if (model is None) == (samples is None):
        raise UserError(f"Give either {option.model} or {option.samples}.")
    if samples is not None and (idle := settings.keys() & SamplerOptions.__annotations__):
        raise UserError(f"{named(min(idle))} is for drawing from a model. Leave it out with {option.samples}.")
    folder, stats = (None if path is None or path is True else files.normalise(path) for path in (out, save_stats))
    if folder and folder.lower().endswith(".json"):
        raise UserError(
            f"{option.out} names a folder. For the results as one file, save what --json prints or Python returns."
        )
    if samples is not None:
        target, strategy = image_target(image_size, None), chosen(strategy)
        request = deferred.evaluation.Request(settings, reference, validation, folder, stats, overwrite)
        return deferred.evaluation.of_images(samples, target, strategy, request)
    model = loaded(model)
    if image_size is not None or strategy not in (None, model.distribute_strategy):
        raise UserError("A model keeps the image_size and strategy that it was loaded with. Give them to ddpm.load.")
    folder = os.path.join(model.origin.run, "evaluation") if out is True and model.origin.run else folder
    return deferred.evaluation.of_model(
        model, deferred.evaluation.Request(settings, reference, validation, folder, stats, overwrite)
    )


def watch(
    workdir: files.PathLike,
    metrics: str | Sequence[str] | None = None,
    reference: Images | None = None,
    *,
    weights: Literal["ema", "raw"] = "ema",
    batch_size: int | None = None,
    validation: Images | None = None,
    out: files.PathLike | None = None,
    network: Network | None = None,
    strategy: Strategy | None = None,
    **settings: Any,
) -> Iterator[dict[str, Any]]:
    """Yield the results for each checkpoint of a run as it appears, until its last. Earlier results are reused."""
    settings, run, strategy = _checked(metrics, settings), files.normalise(workdir), chosen(strategy)
    files.check_writable(folder := os.path.join(run, "evaluation") if out is None else files.normalise(out))
    models = deferred.watching.each_checkpoint(run, weights, strategy, network, {"sample.batch_size": batch_size})
    return deferred.evaluation.of_each(models, deferred.evaluation.Request(settings, reference, validation, folder))


def _checked(metrics: str | Sequence[str] | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, checked as far as they can be before the model is known."""
    settings = given({"metrics": metrics, **settings})
    settings |= {name: os.fspath(value) for name, value in settings.items() if isinstance(value, os.PathLike)}
    load_config(
        Config(), {f"evaluate.{name}": value for name, value in settings.items() if name not in ("steps", "guidance")}
    )
    return settings
