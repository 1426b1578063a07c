"""Our checkpoints: a folder of safetensors files and a manifest that is written last. See docs/formats.md."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from ddpm.config import Config, validate
from ddpm.errors import UserError, first_line
from ddpm.io import files
from ddpm.io.outputs import UNFINISHED
from ddpm.system import progress

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
FOLDER, SNAPSHOTS = "checkpoints", "snapshots"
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

    @property
    def ends_run(self) -> bool:
        return self.step >= self.config.train.steps or "stopped_early" in self.notes

    def read(self, group: str) -> dict[str, np.ndarray]:
        """One group of variables, such as "ema", "raw" or "optimizer"."""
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


def step_path(workdir: str, step: int, folder: str = FOLDER) -> str:
    return os.path.join(workdir, folder, f"step-{step:08d}")


def write(
    path: str, step: int, config: Config, groups: Mapping[str, Mapping[str, Any]], notes: Mapping[str, Any]
) -> None:
    """`groups` holds variables or arrays by name. Until the manifest is there, the folder counts for nothing."""
    intent = {"crc32": dict.fromkeys(f"{group}.safetensors" for group in groups)}
    files.write(os.path.join(path, UNFINISHED), json.dumps(intent).encode())  # it names the files as a manifest does
    checksums = {}
    for group, values in groups.items():
        content = safetensors.numpy.save(as_arrays(values))
        files.write(os.path.join(path, f"{group}.safetensors"), content)
        checksums[f"{group}.safetensors"] = zlib.crc32(content)
    settings = config.model_dump(mode="json")
    manifest = {
        "format": "ddpm",
        "version": FORMAT_VERSION,
        "step": step,
        "config": settings,
        "notes": notes,
        "crc32": checksums,
        "model_crc32": _model_checksum(settings),
    }
    files.write(os.path.join(path, MANIFEST), json.dumps(manifest, indent=1).encode())
    files.remove(os.path.join(path, UNFINISHED))


def as_arrays(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A variable is copied, so training may go on changing it."""
    return {name: v if isinstance(v, np.ndarray) else np.asarray(v.numpy()) for name, v in values.items()}


def _model_checksum(settings: Mapping[str, Any]) -> int:
    """Of the settings that give the weights their meaning. Others, such as the data's path, may be edited."""
    model = [settings["model"], settings["diffusion"], settings["data"]["image_size"], settings["data"]["channels"]]
    model += [settings["data"][name] for name in ("dtype", "range", "levels") if name in settings["data"]]
    return zlib.crc32(json.dumps(model, sort_keys=True).encode())


def own_files(path: str) -> tuple[str, ...]:
    """Patterns for the files that a checkpoint is read from."""
    return os.path.join(path, MANIFEST), os.path.join(glob.escape(path), "*.safetensors")


def is_checkpoint(path: str) -> bool:
    return files.exists(os.path.join(path, MANIFEST))


def open_checkpoint(path: str) -> Checkpoint:
    try:
        manifest = json.loads(files.read(os.path.join(path, MANIFEST)))
        version, settings = manifest["version"], manifest["config"]
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade ddpm."
            )
        if (named := STEP_FOLDER.fullmatch(os.path.basename(path))) and int(named[1]) != manifest["step"]:
            raise ValueError(f"it says step {manifest['step']}")
        if version == 1:
            settings["data"]["colour_profiles"] = False  # its images were read without them
        elif manifest["model_crc32"] != _model_checksum(settings):
            raise Damaged(path, f"the model's settings in {MANIFEST} are not those that it was trained with")
        if version < 3:
            settings["data"]["plain_pictures"] = True
        step, notes, checksums = manifest["step"], manifest["notes"], manifest["crc32"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(path, f"{MANIFEST} can't be read ({first_line(error)})") from None
    try:
        return Checkpoint(path, step, validate(Config, settings), notes, checksums)
    except UserError as error:
        # This is not passed over as damage is: a run that went on from an earlier checkpoint would replace it.
        raise UserError(f"{path} is from a later release, or was edited ({first_line(error)}). Upgrade ddpm.") from None


def step_folders(workdir: str, folder: str = FOLDER) -> dict[int, str]:
    """By step, oldest first, finished or not."""
    matches = filter(None, map(STEP_FOLDER.fullmatch, files.names_in(os.path.join(workdir, folder))))
    return dict(sorted((int(match[1]), os.path.join(workdir, folder, match[0])) for match in matches))


def finished(workdir: str, folder: str = FOLDER) -> list[str]:
    """Oldest first."""
    return list(filter(is_checkpoint, step_folders(workdir, folder).values()))


def enclosing_run(path: str) -> str | None:
    """The run that keeps its checkpoints in `path`. The name alone doesn't tell: a run may be called that too."""
    outer, name = os.path.split(files.absolute(path))
    return outer if name == FOLDER and finished(outer) else None


def use_newest(paths: Iterable[str], use: Callable[[Checkpoint], T], quietly: bool = False) -> T:
    """`use` the newest checkpoint that turns out whole, reporting those that don't."""
    *newer, oldest = reversed(list(paths))
    for path in newer:
        try:
            return use(open_checkpoint(path))
        except Damaged as error:
            if not quietly:
                progress.say(f"{error} Trying the one before it.")
    try:
        return use(open_checkpoint(oldest))
    except Damaged as error:
        raise UserError(f"{error} There is no earlier one; restore it from a copy, or start a new run.") from None


def is_interrupted(path: str) -> bool:
    """Whether the folder is what a killed `write` or `delete` left."""
    names = files.names_in(path)
    begun = UNFINISHED in names or all(files.is_partial(name, UNFINISHED) for name in names)
    return files.is_folder(path) and begun and MANIFEST not in names


def delete(path: str) -> None:
    """Remove a checkpoint's own files, and the folder only if nothing else was put in it."""
    if os.path.islink(path):
        return  # the user moved it away, to keep it
    # Without its manifest, a half-deleted folder isn't taken for a checkpoint. The mark needs no room on a full disk.
    if is_checkpoint(path):
        files.remove(os.path.join(path, UNFINISHED))
        files.move(os.path.join(path, MANIFEST), os.path.join(path, UNFINISHED))
    own_names = [MANIFEST, UNFINISHED]
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        own_names += json.loads(files.read(os.path.join(path, UNFINISHED)))["crc32"]
    for name in sorted(files.names_in(path), key=UNFINISHED.__eq__):
        if any(name == own or files.is_partial(name, own) for own in own_names):
            files.remove(os.path.join(path, name))
    if not files.names_in(path):
        files.remove(path)
