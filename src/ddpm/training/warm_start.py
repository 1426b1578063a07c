"""Starting a run from another model's weights."""

import dataclasses

from ddpm.config import Config, load_config
from ddpm.config.reading import flatten
from ddpm.data.labels import places_by_name
from ddpm.errors import UserError
from ddpm.formats.stored import Stored
from ddpm.model import DiffusionModel
from ddpm.system import progress

INHERITED = ("model.", "diffusion.", "data.image_size", "data.channels")


def inherit(config: Config, source: Config) -> Config:
    """`config`, with the source's network, diffusion and image shape wherever it doesn't set its own."""
    own, theirs = flatten(config.model_dump(exclude_unset=True)), flatten(source.model_dump())
    if any(own.get(key, theirs[key]) != theirs[key] for key in ("diffusion.schedule", "diffusion.timesteps")):
        del theirs["diffusion.beta_range"]  # it was chosen for the source's schedule and T
    if own.get("model.network", theirs["model.network"]) != theirs["model.network"]:
        del theirs["model.arguments"]
    own = {key: value for key, value in own.items() if key != "data.channels" or value}
    del theirs["model.classes"]  # those are the new data's
    return load_config(
        config, {key: value for key, value in theirs.items() if key.startswith(INHERITED) and key not in own}
    )


def warm_start(model: DiffusionModel, source: Stored) -> None:
    """Load every layer whose name and shapes match, and say which did not."""
    weights = model.named_weights()
    if adapt := getattr(model.network, "with_other_classes", None):
        places = places_by_name(source.config.model.classes, model.config.model.classes)
        source = dataclasses.replace(
            source, weights=adapt(source.weights, places, source.config.train.label_dropout > 0)
        )

    def layer(name: str) -> str:
        return name.rpartition(".")[0]

    fresh = {
        layer(name)
        for name, w in weights.items()
        if name not in source.weights or source.weights[name].shape != w.shape
    }
    loaded = {name: source.weights[name] for name in weights if layer(name) not in fresh}
    if not loaded:
        raise UserError(
            f"No layer of '{source.origin.name}' fits this model. Leave the model section out of the config to take "
            "over its architecture, as configs/finetune.yaml does."
        )
    model.assign_weights({**weights, **loaded})
    unused = {layer(name) for name in source.weights.keys() - weights.keys()}
    theirs, ours = flatten(source.config.model_dump()), flatten(model.config.model_dump())
    changed = [
        f"{key} ({theirs[key]} there)"
        for key in ours
        if key.startswith((*INHERITED, "data.range")) and ours[key] != theirs[key]
    ]
    progress.say(f"Loaded {len(loaded)} of {len(weights)} weights from {source.origin.name}")
    progress.say(f"  starting fresh: {', '.join([*sorted(fresh), 'the optimizer', 'the step count'])}")
    for label, names in (("not used", sorted(unused)), ("set otherwise", changed)):
        if names:
            progress.say(f"  {label}: {', '.join(names)}")
