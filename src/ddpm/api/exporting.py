"""`ddpm.export`."""

from __future__ import annotations

import fnmatch
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

from ddpm.api.models import check_model
from ddpm.errors import UserError, suggestion
from ddpm.io import files, outputs

if TYPE_CHECKING:
    from ddpm.model import DiffusionModel


class Format(NamedTuple):
    files: tuple[str, ...]
    """Everything that it puts in its folder."""
    signature: bytes
    """What the first of those holds if ddpm exported it."""


FORMATS = {
    "ddpm": Format(("checkpoint.json", "ema.safetensors"), b'"weights":'),
    "diffusers": Format(
        (
            "model_index.json",
            "scheduler/scheduler_config.json",
            "unet/config.json",
            "unet/diffusion_pytorch_model.safetensors",
        ),
        b'"_exported_by": "ddpm"',
    ),
    "saved_model": Format(
        (
            "assets.extra/ddpm.json",
            "saved_model.pb",
            "fingerprint.pb",
            "variables/variables.index",
            "variables/variables.data-*",
        ),
        b'"_exported_by": "ddpm"',
    ),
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
    from ddpm.formats import ddpm_export, diffusers_export, saved_model
    from ddpm.sampling.choosing import make_plan
    from ddpm.system.distribute import is_chief

    path = files.normalise(out)
    check_export(path, format, overwrite, sampler, steps, grid, guidance)
    if not is_chief(model.distribute_strategy):
        return
    replaced = functools.partial(_earlier_export, format)
    with outputs.claimed(path, overwrite, model.sources(), replaced), outputs.whole_folder(path, replaced) as staged:
        if format == "saved_model":
            saved_model.write(staged, model, make_plan(model, sampler, steps, grid, guidance))
        elif format == "diffusers":
            diffusers_export.write(staged, model)
        else:
            ddpm_export.write(staged, model)


def check_export(path: str, format: str, overwrite: bool, *sampler_settings: object) -> None:
    if format not in FORMATS:
        raise UserError(f"There is no format '{format}'. {suggestion(format, FORMATS)}")
    if format != "saved_model" and any(setting is not None for setting in sampler_settings):
        raise UserError(
            f"The {format} format has no sampler built in. Leave out --sampler, --steps, --grid and --guidance."
        )
    if os.path.splitext(path)[1].lower() in (".safetensors", ".pb", ".zip", ".json"):
        raise UserError(f"An export is a folder, not a file like '{path}'. Leave out the extension.")
    outputs.check(path, overwrite, functools.partial(_earlier_export, format))


def _earlier_export(format: str, folder: str) -> list[str]:
    """Beside a run's or another format's files, it would be unclear which model the folder holds."""
    (signed, *_), names = FORMATS[format].files, [name for name in files.names_in(folder) if not name.startswith(".")]
    for name in names:
        path = os.path.join(folder, name)
        for found in (f"{name}/{rest}" for rest in files.walk(path)) if files.is_folder(path) else [name]:
            if not any(fnmatch.fnmatch(found, own) for own in FORMATS[format].files):
                raise UserError(
                    f"'{folder}' holds {found!r}, which is no part of a {format} export. Choose a new folder."
                )
    path = os.path.join(folder, signed)
    ours = outputs.is_unfinished(folder) or (files.exists(path) and FORMATS[format].signature in files.read(path))
    if names and not ours:
        raise UserError(
            f"'{folder}' holds {names[0]!r}, which this version of ddpm did not export. Choose a new folder."
        )
    return names
