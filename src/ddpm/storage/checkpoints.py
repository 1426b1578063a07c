"""Our checkpoints: a folder of safetensors files and a manifest that is written last. See docs/formats.md."""

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from ddpm import files, progress
from ddpm.config import Config, validate
from ddpm.errors import UserError, first_line

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
FOLDER = "checkpoints"
STEP_FOLDER = re.compile(r"step-(\d+)")

T = TypeVar("T")


class Damaged(UserError):
    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {why}.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    step: int
    config: Config
    notes: dict[str, Any]
    """Facts about the run that aren't settings."""
    checksums: dict[str, int]

    def read(self, group: str) -> dict[str, np.ndarray]:
        """One of "ema", "raw" and "optimizer"."""
        name = f"{group}.safetensors"
        if name not in self.checksums:
            raise UserError(f"{self.path} holds no {group} weights, only {', '.join(self.checksums)}.")
        try:
            content = files.read(os.path.join(self.path, name))
        except FileNotFoundError:
            raise Damaged(self.path, f"{name} is missing") from None
        if zlib.crc32(content) != self.checksums[name]:
            raise Damaged(self.path, f"{name} fails its checksum")
        return safetensors.numpy.load(content)


def step_path(workdir: str, step: int) -> str:
    return os.path.join(workdir, FOLDER, f"step-{step:08d}")


def write(
    path: str, step: int, config: Config, groups: Mapping[str, Mapping[str, Any]], notes: Mapping[str, Any]
) -> None:
    """`groups` holds variables by name. Until the manifest is there, the folder counts for nothing."""
    files.remove(os.path.join(path, MANIFEST))
    checksums = {}
    for group, values in groups.items():
        content = safetensors.numpy.save({name: variable.numpy() for name, variable in values.items()})
        files.write(os.path.join(path, f"{group}.safetensors"), content)
        checksums[f"{group}.safetensors"] = zlib.crc32(content)
    manifest = {
        "format": "ddpm",
        "version": FORMAT_VERSION,
        "step": step,
        "config": config.model_dump(mode="json"),
        "notes": notes,
        "crc32": checksums,
    }
    files.write(os.path.join(path, MANIFEST), json.dumps(manifest, indent=1).encode())


def is_checkpoint(path: str) -> bool:
    return files.exists(os.path.join(path, MANIFEST))


def open_checkpoint(path: str) -> Checkpoint:
    try:
        manifest = json.loads(files.read(os.path.join(path, MANIFEST)))
        version, named = manifest["version"], STEP_FOLDER.fullmatch(os.path.basename(path))
        if version <= FORMAT_VERSION:
            if named and int(named[1]) != manifest["step"]:
                raise ValueError(f"it says step {manifest['step']}")
            config = validate(Config, manifest["config"])
            return Checkpoint(path, manifest["step"], config, manifest["notes"], manifest["crc32"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(path, f"{MANIFEST} can't be read ({first_line(error)})") from None
    except UserError as error:
        raise Damaged(path, f"its config is invalid, or from a later release ({first_line(error)})") from None
    raise UserError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade ddpm.")


def step_folders(workdir: str) -> dict[int, str]:
    """By step, oldest first, finished or not."""
    folder = os.path.join(workdir, FOLDER)
    matches = filter(None, map(STEP_FOLDER.fullmatch, files.names_in(folder)))
    return dict(sorted((int(match[1]), os.path.join(folder, match[0])) for match in matches))


def finished(workdir: str) -> list[str]:
    """Oldest first."""
    return list(filter(is_checkpoint, step_folders(workdir).values()))


def enclosing_run(path: str) -> str | None:
    """The run that keeps its checkpoints in `path`. The name alone doesn't tell: a run may be called that too."""
    outer, name = os.path.split(files.absolute(path))
    return outer if name == FOLDER and finished(outer) else None


def use_newest(paths: Iterable[str], use: Callable[[Checkpoint], T]) -> T:
    """`use` the newest checkpoint that turns out whole, reporting those that don't."""
    *newer, oldest = reversed(list(paths))
    for path in newer:
        try:
            return use(open_checkpoint(path))
        except Damaged as error:
            progress.say(f"{error} Trying the one before it.")
    try:
        return use(open_checkpoint(oldest))
    except Damaged as error:
        raise UserError(f"{error} There is no earlier one; restore it from a copy, or start a new run.") from None


def prune(workdir: str, step: int, keep: int) -> None:
    """After saving `step`, delete all but `keep` checkpoints up to it, and what interrupted saves left."""
    folders = step_folders(workdir)
    whole = [path for number, path in folders.items() if number <= step and is_checkpoint(path)]
    for number, path in folders.items():
        if path not in whole[-keep:] and (number < step or not is_checkpoint(path)):
            delete(path)


def delete(path: str) -> None:
    files.remove(os.path.join(path, MANIFEST))  # first, so that a half-deleted folder isn't taken for a checkpoint
    files.remove(path)
