"""Writing a model in one of the formats, under the rules for outputs."""

import fnmatch
import functools
import inspect
import os
from typing import Any

from ddpm.errors import UserError, named, suggestion
from ddpm.formats import diffusers_export, native, saved_model
from ddpm.io import files, outputs
from ddpm.model import DiffusionModel
from ddpm.system.distribute import is_chief

# Each has `write(folder, model)`, `FILES` that match all that it writes, and a `SIGNATURE` that the first holds.
# If it builds a sampler in, its `write` also takes the arguments of `make_plan`.
WRITERS: dict[str, Any] = {"ddpm": native, "diffusers": diffusers_export, "saved_model": saved_model}


def check(path: str, format: str, overwrite: bool, sampler: dict[str, Any]) -> None:
    if format not in WRITERS:
        raise UserError(f"There is no format '{format}'. {suggestion(format, WRITERS)}")
    if sampler and "sampler" not in inspect.signature(WRITERS[format].write).parameters:
        raise UserError(f"The {format} format has no sampler built in. Leave out {named(min(sampler))}.")
    if os.path.splitext(path)[1].lower() in (".safetensors", ".pb", ".zip", ".json"):
        raise UserError(f"An export is a folder, not a file like '{path}'. Leave out the extension.")
    outputs.check(path, overwrite, functools.partial(_earlier_export, format))


def write(model: DiffusionModel, path: str, format: str, overwrite: bool, sampler: dict[str, Any]) -> None:
    replaced = functools.partial(_earlier_export, format)
    if is_chief(model.distribute_strategy):
        with (
            outputs.claimed(path, overwrite, model.sources(), replaced),
            outputs.whole_folder(path, replaced) as staged,
        ):
            WRITERS[format].write(staged, model, **sampler)


def _earlier_export(format: str, folder: str) -> list[str]:
    """Beside a run's or another format's files, it would be unclear which model the folder holds."""
    writer, names = WRITERS[format], [name for name in files.names_in(folder) if not name.startswith(".")]
    for name in names:
        path = os.path.join(folder, name)
        for found in (f"{name}/{rest}" for rest in files.walk(path)) if files.is_folder(path) else [name]:
            if not any(fnmatch.fnmatch(found, own) for own in writer.FILES):
                raise UserError(
                    f"'{folder}' holds {found!r}, which is no part of a {format} export. Choose a new folder."
                )
    signed = os.path.join(folder, writer.FILES[0])
    if names and not (
        outputs.is_unfinished(folder) or (files.exists(signed) and writer.SIGNATURE in files.read(signed))
    ):
        raise UserError(
            f"'{folder}' holds {names[0]!r}, which this version of ddpm did not export. Choose a new folder."
        )
    return names
