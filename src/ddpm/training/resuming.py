"""Whether a stored run may be continued with the settings and images at hand."""

from ddpm.config import Config, load_config
from ddpm.config.reading import flatten
from ddpm.data.image_set import ImageSet
from ddpm.errors import UserError, option
from ddpm.formats.checkpoints import Checkpoint
from ddpm.io import files
from ddpm.system import progress

# Settings that make it another run. Others, such as the learning rate or the step limit, may change.
IDENTITY: tuple[str, ...] = ("seed", "model.", "diffusion.", "train.optimizer", "train.loss")
IDENTITY += ("data.image_size", "data.channels", "data.crop", "data.dtype", "data.range", "data.levels")
FREE = ("model.dropout", "model.precision", "model.recompute")
# Of the settings that may change, these shape the weights, unless they only say what is shown and stored.
SHAPING = ("train.", "data.flip", "data.quarter_turns", "model.dropout", "model.precision")
BOOKKEEPING = ("_every", "sample_count", "checkpoint_secs", "keep_checkpoints", "keep_snapshots", "microbatch_size")
READING = ("channels", "dtype", "range", "levels", "colour_profiles", "plain_pictures", "stream")


def read_as_before(config: Config, stored: Config) -> Config:
    """A run goes on reading its images the way that it began to, unless told otherwise."""
    kept = {name for name in READING if name not in config.data.model_fields_set or getattr(config.data, name) is None}
    return load_config(config, {f"data.{name}": getattr(stored.data, name) for name in kept})


def with_values(config: Config, images: ImageSet) -> Config:
    """With all that the images decide filled in."""
    values, is_streamed = images.values, images.block_sizes is not None
    found = {"channels": images.shape[2], "dtype": values.dtype, "levels": values.levels, "stream": is_streamed}
    found |= {"range": config.data.range or values.range}
    if config.data.plain_pictures:  # it may be a stored run, which has none of these
        found = {"channels": images.shape[2]}
    return load_config(config, {f"data.{name}": value for name, value in found.items()})


def with_classes(config: Config, images: ImageSet, stored: Config | None) -> Config:
    """A conditional model takes the classes that its images have. A stored run keeps them in its own order."""
    if not config.model.conditional or config.model.classes or images.labels is None:
        return config
    present = images.present_classes()
    same = stored and set(stored.model.classes) == set(present)
    return load_config(config, {"model.classes": stored.model.classes if stored and same else present})


def check_same_run(
    checkpoint: Checkpoint, config: Config, images: ImageSet, data_digest: str, init_from: str | None
) -> None:
    if "skipped_steps" not in checkpoint.notes:
        raise UserError(
            f"{checkpoint.path} holds only weights. Give it as {option.init_from}, with another {option.workdir}."
        )
    stored, asked = (flatten(settings.model_dump(mode="json")) for settings in (checkpoint.config, config))
    changes = {key: f"{key} was {stored[key]}, is now {value}" for key, value in asked.items() if stored[key] != value}
    conflicts = [text for key, text in changes.items() if key.startswith(IDENTITY) and key not in FREE]
    if not conflicts and checkpoint.notes["data_digest"] != data_digest:
        conflicts = [changes.get("data.source", f"the images or labels in {config.data.source} have changed")]
    if conflicts and images.left_out and checkpoint.notes["data_digest"] != data_digest:
        conflicts.append(f"it may have trained on {images.left_out[0]} too, as data.split=all does")
    started_from = checkpoint.notes["init_from"]
    if init_from and not (started_from and files.absolute(init_from) == files.absolute(started_from)):
        conflicts.append(f"it started from {started_from or 'random weights'}, not {init_from}")
    if conflicts:
        raise UserError(
            f"{checkpoint.path} belongs to another run: {'; '.join(conflicts)}. Undo that to resume it, or choose "
            f"another {option.workdir}."
        )
    if checkpoint.step >= config.train.steps:
        _check_nothing_is_left_undone(checkpoint, config, changes)
    if changes:
        progress.say(f"Changed since the checkpoint: {'; '.join(changes.values())}")
    if checkpoint.step < config.train.steps and "train.steps" in changes and config.train.learning_rate_decay != "none":
        progress.say(f"The learning rate takes up the decay that ends at step {config.train.steps:,}.")


def _check_nothing_is_left_undone(checkpoint: Checkpoint, config: Config, changes: dict[str, str]) -> None:
    """No step is left to take, so the result would not be that of the settings asked for."""
    idle = [key for key in changes if key.startswith(SHAPING) and not key.endswith((*BOOKKEEPING, "fine_tune"))]
    if unapplied := [changes[key] for key in idle if key != "train.steps" or checkpoint.step > config.train.steps]:
        raise UserError(
            f"The run is already at step {checkpoint.step:,}, so this would change nothing: {'; '.join(unapplied)}. "
            f"Choose another {option.workdir}, or raise train.steps to train further."
        )
