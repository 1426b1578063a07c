"""`ddpm.evaluate` and `ddpm.watch`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ddpm.api import models
from ddpm.api.data import Images, image_target
from ddpm.config import Config, load_config
from ddpm.config.schema import SAMPLER_SETTINGS
from ddpm.errors import NumericalError, UserError
from ddpm.io import files, outputs
from ddpm.system import progress

if TYPE_CHECKING:
    from ddpm.evaluation.evaluator import Evaluator
    from ddpm.formats.stored import Weights
    from ddpm.model import DiffusionModel
    from ddpm.system.distribute import Strategy


def evaluate(
    model: DiffusionModel | None = None,
    metrics: str | Sequence[str] | None = None,
    reference: Images | None = None,
    *,
    samples: Images | None = None,
    validation: Images | None = None,
    image_size: int | tuple[int, int] | None = None,
    out: files.PathLike | None = None,
    save_stats: files.PathLike | None = None,
    overwrite: bool = False,
    strategy: Strategy | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model, or the images in `samples`. Pictures, JSON and TensorBoard events go to the folder `out`.

    A model's results that are already there are returned, unless `overwrite`.

    `settings` are those of the config's `evaluate` section: features, num, sampler, steps, grid, guidance, seed, exact.
    """
    if (model is None) == (samples is None):
        raise UserError("Give either --ckpt or --samples.")
    if model is not None:
        models.check_model(model)
    if samples is not None and (idle := [name for name in SAMPLER_SETTINGS if settings.get(name) is not None]):
        raise UserError(f"--{idle[0]} is for drawing from a model. Leave it out with --samples.")
    if model is not None and (image_size is not None or strategy not in (None, model.distribute_strategy)):
        raise UserError("A model keeps the image_size and strategy that it was loaded with. Give them to ddpm.load.")
    config = with_settings(Config() if model is None else model.config, metrics, settings)
    inputs = [reference, samples, validation, config.evaluate.features, config.evaluate.sampler]
    inputs += model.sources() if model else []
    if out is not None:
        if os.fspath(out).lower().endswith(".json"):
            raise UserError("--out names a folder. For the results as one file, redirect the output of --json.")
        outputs.check_apart(files.normalise(out), inputs, may_hold=True)  # it writes only in a folder of its own there
        files.check_writable(files.normalise(out))
    if save_stats is not None:
        outputs.check_apart(files.normalise(save_stats), inputs)
        outputs.check(files.normalise(save_stats), overwrite)

    strategy = model.distribute_strategy if model else strategy or models.strategy()
    if samples is not None:
        from ddpm.data.opening import load_images

        images = load_images(samples, image_target(image_size, None))
        shape = {"data.image_size": images.shape[:2], "data.channels": images.shape[2]}
        config = load_config(config, shape | {"evaluate.num": settings.get("num") or images.count})
    evaluator = _evaluator(strategy, config, reference, validation)
    if save_stats is not None:
        from ddpm.system.distribute import is_chief

        with outputs.claimed(files.normalise(save_stats), overwrite, [], writes=is_chief(strategy)):
            evaluator.save_statistics(files.normalise(save_stats))
    folder = None if out is None else files.normalise(out)
    if model:
        return evaluator.evaluate(model, folder, again=overwrite).as_dict()
    return evaluator.evaluate_images(images, config.evaluate.num, folder).as_dict()


def watch(
    workdir: files.PathLike,
    metrics: str | Sequence[str] | None = None,
    reference: Images | None = None,
    *,
    weights: Weights = "ema",
    batch_size: int | None = None,
    validation: Images | None = None,
    out: files.PathLike | None = None,
    strategy: Strategy | None = None,
    **settings: Any,
) -> Iterator[dict[str, Any]]:
    """Yield the results for each checkpoint of a run as it appears, until its last. Earlier results are reused."""
    check_settings(metrics, settings)
    strategy = strategy or models.strategy()
    from ddpm.evaluation.watching import each_checkpoint

    run = files.normalise(workdir)
    folder = os.path.join(run, "evaluation") if out is None else files.normalise(out)
    files.check_writable(folder)
    evaluator = None
    for model in each_checkpoint(run, weights, strategy):
        if evaluator is None:
            outputs.check_apart(folder, [reference, validation, *model.sources()], may_hold=True)
        if batch_size is not None:
            model.config = load_config(model.config, {"sample.batch_size": batch_size})
        evaluator = evaluator or _evaluator(
            strategy, with_settings(model.config, metrics, settings), reference, validation
        )
        try:
            results = evaluator.evaluate(model, folder).as_dict()
        except NumericalError as error:
            progress.say(f"Step {model.origin.step:,} was not evaluated. {error}")
        else:
            yield results


def check_settings(metrics: str | Sequence[str] | None, settings: dict[str, Any]) -> None:
    """All that can be checked before the model is known."""
    with_settings(Config(), metrics, settings | {"steps": None, "guidance": None})


def with_settings(config: Config, metrics: str | Sequence[str] | None, settings: dict[str, Any]) -> Config:
    given = {name: value for name, value in {"metrics": metrics, **settings}.items() if value is not None}
    given |= {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
    if given.get("features") == "dinov2" and metrics is None:
        given["metrics"] = [name for name in config.evaluate.metrics if name != "is"] or ["fid"]
    if "sampler" in given:
        given = {"steps": None, "grid": None} | given  # the config's were meant for the config's sampler
    return load_config(config, {f"evaluate.{name}": value for name, value in given.items()})


def _evaluator(strategy: Strategy, config: Config, reference: Images | None, validation: Images | None) -> Evaluator:
    from ddpm.evaluation.evaluator import Evaluator
    from ddpm.evaluation.references import load_references

    return Evaluator(strategy, config, *load_references(config, reference, validation))
