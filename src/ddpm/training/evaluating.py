"""Evaluation inside a training run, and keeping its best checkpoint."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ddpm.config import Config, load_config
from ddpm.config.schema import SAMPLER_NAMES
from ddpm.data.image_set import ImageSet
from ddpm.errors import UserError
from ddpm.evaluation.evaluator import Evaluator, NoFeatureNetwork
from ddpm.evaluation.metrics import METRICS, Needs
from ddpm.evaluation.references import load_references
from ddpm.formats import checkpoints
from ddpm.model import DiffusionModel
from ddpm.system import distribute, progress


def make_evaluator(config: Config, images: ImageSet, strategy: distribute.Strategy) -> Evaluator | None:
    """None if the run isn't evaluated. A missing feature network costs its metrics, never the run."""
    if not config.evaluate.every:
        return None
    if (config.evaluate.sampler or config.sample.sampler) not in SAMPLER_NAMES:
        raise UserError("A calibrated plan fits one set of weights, not a run. Name a sampler in evaluate.sampler.")
    references = load_references(config, loaded=images)
    if references.validation_in_training:
        progress.say(f"{references.validation_in_training:,} of the validation images are also training images")
    try:
        return Evaluator(strategy, config, *references)
    except NoFeatureNetwork as error:
        dropped = [name for name in config.evaluate.metrics if Needs.FEATURES in METRICS[name].needs]
        progress.say(f"This run will not measure {', '.join(dropped)}. {error}")
    others = tuple(name for name in config.evaluate.metrics if name not in dropped)
    others = others or (("loss",) if references.validation else ())
    return Evaluator(strategy, load_config(config, {"evaluate.metrics": others}), *references) if others else None


def evaluate(
    evaluator: Evaluator, model: DiffusionModel, workdir: str, groups: Mapping[str, Any], writer: Callable
) -> dict[str, Any]:
    """Score the model unless that was done before, and keep `groups` as the best checkpoint if it is."""
    report = evaluator.evaluate(model, os.path.join(workdir, "evaluation"), writer=writer)
    results = report.as_dict()
    if distribute.is_chief(evaluator.strategy):
        progress.say(f"Step {report.step:,}: " + ", ".join(f"{n} {results[n]:.5g}" for n in METRICS if n in results))
        if metric := next((name for name in results["metrics"] if METRICS[name].best), None):
            # It stays comparable when the run is moved, or other metrics are added.
            notes = {"metric": metric, "score": results[metric], "method": report.method("model", "metrics", "exact")}
            arrays = {group: checkpoints.as_arrays(values) for group, values in groups.items()}
            step = results["step"]
            writer(lambda: _keep_if_best(os.path.join(workdir, "best"), step, model.config, arrays, notes))
    return results


def _keep_if_best(folder: str, step: int, config: Config, groups: Mapping[str, Any], notes: dict[str, Any]) -> None:
    """A best that was measured another way can't be compared, and stays."""
    earlier = []
    for path in checkpoints.finished(folder):
        try:
            earlier.append(checkpoints.open_checkpoint(path))
        except checkpoints.Damaged as error:
            progress.say(str(error))
    rivals = [found for found in earlier if all(found.notes[key] == notes[key] for key in ("metric", "method"))]
    scores, best = [rival.notes["score"] for rival in rivals], METRICS[notes["metric"]].best
    if best and notes["score"] not in scores and best([notes["score"], *scores]) == notes["score"]:
        checkpoints.write(checkpoints.step_path(folder, step), step, config, groups, notes)
        for rival in rivals:
            if rival.step != step:
                checkpoints.delete(rival.path)
