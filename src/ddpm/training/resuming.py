"""Whether a stored run may be continued with the settings and images at hand."""

from ddpm import files, progress
from ddpm.config import Config
from ddpm.config.reading import flatten
from ddpm.errors import UserError
from ddpm.storage.checkpoints import Checkpoint

# Settings that make it another run. Others, such as the learning rate or the step limit, may change.
IDENTITY = ("seed", "model.", "diffusion.", "data.image_size", "data.channels", "train.optimizer")
FREE = ("model.dropout", "model.precision", "model.recompute")


def check_same_run(checkpoint: Checkpoint, config: Config, data_digest: str, init_from: str | None) -> None:
    if "data_digest" not in checkpoint.notes:
        raise UserError(f"{checkpoint.path} holds only weights. Give it as --init_from, with another --workdir.")
    stored, asked = (flatten(settings.model_dump(mode="json")) for settings in (checkpoint.config, config))
    changes = {key: f"{key} was {stored[key]}, is now {value}" for key, value in asked.items() if stored[key] != value}
    conflicts = [text for key, text in changes.items() if key.startswith(IDENTITY) and key not in FREE]
    if not conflicts and checkpoint.notes["data_digest"] != data_digest:
        conflicts = [changes.get("data.source", f"the images or labels in {config.data.source} have changed")]
    started_from = checkpoint.notes["init_from"]
    if init_from and not (started_from and files.absolute(init_from) == files.absolute(started_from)):
        conflicts.append(f"it started from {started_from or 'random weights'}, not {init_from}")
    if conflicts:
        raise UserError(
            f"{checkpoint.path} belongs to another run: {'; '.join(conflicts)}. Undo that to resume it, or choose "
            "another --workdir."
        )
    if changes:
        progress.say(f"Changed since the checkpoint: {'; '.join(changes.values())}")
    if "train.steps" in changes and config.train.learning_rate_decay != "none":
        progress.say(f"The learning rate takes up the decay that ends at step {config.train.steps:,}.")
