"""From what the user asks for to an `Evaluator`'s results."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddpm.config import Config, load_config
from ddpm.data.opening import Images, load_images
from ddpm.data.targets import Target
from ddpm.errors import NumericalError
from ddpm.evaluation.evaluator import Evaluator
from ddpm.evaluation.metrics import METRICS, Needs
from ddpm.evaluation.references import load_references, statistics_file
from ddpm.io import files, outputs
from ddpm.model import DiffusionModel
from ddpm.system import distribute, progress


class Request(NamedTuple):
    settings: dict[str, Any]
    """Changes to the config's `evaluate` section."""
    reference: Images | None
    validation: Images | None
    folder: str | None
    statistics_path: str | None = None
    overwrite: bool = False


def of_model(model: DiffusionModel, request: Request) -> dict[str, Any]:
    evaluator = _evaluator(model.distribute_strategy, model.config, request, model.sources(), model.origin.data_digest)
    return evaluator.evaluate(model, request.folder, again=request.overwrite).as_dict()


def of_images(samples: Images, target: Target, strategy: distribute.Strategy, request: Request) -> dict[str, Any]:
    """The real images decide what is black and white, so that scores against them can be compared."""
    target = target._replace(finds_grey=False)  # grey samples must not make a colour reference grey
    images = load_images(samples, target)
    values, real = images.values, request.reference
    if not values.are_pictures and real is not None and not statistics_file(real):
        own = load_images(real, target._replace(size=(images.shape[0], images.shape[1]), channels=images.shape[2]))
        values = own.values
        if values.dtype != images.values.dtype and "uint8" in (values.dtype, images.values.dtype):
            images = load_images(samples, target._replace(dtype=values.dtype, levels=values.levels))
    settings = {"data.image_size": images.shape[:2], "data.channels": images.shape[2], "evaluate.num": images.count}
    settings |= {f"data.{name}": value for name, value in values._asdict().items()}
    evaluator = _evaluator(strategy, load_config(Config(), settings), request, [samples])
    return evaluator.evaluate_images(images, evaluator.settings.num, request.folder).as_dict()


def of_each(models: Iterator[DiffusionModel], request: Request) -> Iterator[dict[str, Any]]:
    """`models` are one run's checkpoints."""
    evaluator = None
    for model in models:
        evaluator = evaluator or _evaluator(
            model.distribute_strategy, model.config, request, model.sources(), model.origin.data_digest
        )
        try:
            results = evaluator.evaluate(model, request.folder).as_dict()
        except NumericalError as error:
            progress.say(f"Step {model.origin.step:,} was not evaluated. {error}")
        else:
            yield results


def _evaluator(
    strategy: distribute.Strategy, config: Config, request: Request, inputs: list[Any], digest: str | None = None
) -> Evaluator:
    """It has written the reference's statistics, if they were asked for."""
    given = request.settings
    if given.get("features") == "dinov2":
        usable = [name for name in config.evaluate.metrics if Needs.LOGITS not in METRICS[name].needs]
        given = {"metrics": usable or ["fid"]} | given
    if "sampler" in given:
        given = {"steps": None, "grid": None} | given  # the config's were meant for the config's sampler
    config = load_config(config, {f"evaluate.{name}": value for name, value in given.items()})
    inputs = [*inputs, request.reference, request.validation, config.evaluate.features, config.evaluate.sampler]
    if request.folder is not None:
        outputs.check_apart(request.folder, inputs, may_hold=True)  # it writes only in a folder of its own there
        files.check_writable(request.folder)
    path, chief = request.statistics_path, distribute.is_chief(strategy)
    with contextlib.nullcontext() if path is None else outputs.claimed(path, request.overwrite, inputs, writes=chief):
        evaluator = Evaluator(
            strategy, config, *load_references(config, request.reference, request.validation, digest=digest)
        )
        if path is not None:
            evaluator.save_statistics(path)
    return evaluator
