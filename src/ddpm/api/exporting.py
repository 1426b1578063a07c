"""`ddpm.export`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ddpm import files
from ddpm.api.models import check_model
from ddpm.errors import UserError, suggestion

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel

# Everything that each format puts in its folder.
FORMATS = {
    "ddpm": {"checkpoint.json", "ema.safetensors"},
    "diffusers": {"model_index.json", "scheduler", "unet"},
    "saved_model": {"saved_model.pb", "fingerprint.pb", "assets", "variables"},
}


def export(
    model: DiffusionModel,
    out: files.PathLike,
    format: str = "ddpm",
    *,
    sampler: files.PathLike | None = None,
    steps: int | None = None,
    grid: str | None = None,
    guidance: float | None = None,
    overwrite: bool = False,
) -> None:
    """Write the model to the folder `out`. The sampler's settings are for a `saved_model`, which has one built in."""
    check_model(model)
    from ddpm.distribute import is_chief
    from ddpm.sampling import saved_model
    from ddpm.sampling.choosing import make_plan
    from ddpm.storage import ddpm_export, diffusers_export

    path = files.normalise(out)
    check_export(path, format, overwrite, sampler, steps, grid, guidance)
    if not is_chief(model.distribute_strategy):
        return
    if format == "saved_model":
        saved_model.write(path, model, make_plan(model, sampler, steps, grid, guidance))
    elif format == "diffusers":
        diffusers_export.write(path, model)
    else:
        ddpm_export.write(path, model)


def check_export(path: str, format: str, overwrite: bool, *sampler_settings: object) -> None:
    if format not in FORMATS:
        raise UserError(f"There is no format '{format}'. {suggestion(format, FORMATS)}")
    if format != "saved_model" and any(setting is not None for setting in sampler_settings):
        raise UserError(
            f"The {format} format has no sampler built in. Leave out --sampler, --steps, --grid and --guidance."
        )
    if os.path.splitext(path)[1].lower() in (".safetensors", ".pb", ".zip", ".json"):
        raise UserError(f"An export is a folder, not a file like '{path}'. Leave out the extension.")
    # Beside a run's or another format's files, it would be unclear which model the folder holds.
    if others := [name for name in files.names_in(path) if name not in FORMATS[format] and not name.startswith(".")]:
        raise UserError(f"'{path}' holds {others[0]!r}, which is no part of a {format} export. Choose a new folder.")
    files.check_output(path, overwrite, folder=True)
