"""From what the user typed to the source that reads it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from ddpm import files
from ddpm.data import decoded
from ddpm.data.arrays import IDX_IMAGES, IdxSource, NpySource, NpzSource
from ddpm.data.folders import FolderSource, ZipSource, is_litter, looks_like_image
from ddpm.data.records import RECORD_FILE, RecordSource
from ddpm.data.source import Source
from ddpm.errors import UserError, suggestion
from ddpm.images.reading import Target
from ddpm.runtime import on_this_machine, quiet_logging

PACKAGED = Path(__file__).with_name("packaged")
BY_EXTENSION: dict[str, Callable[[str, str], Source]] = {".npz": NpzSource, ".npy": NpySource, ".zip": ZipSource}
TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")


def load_images(
    name: str, target: Target, split: str = "train", tfds_dir: str | None = None, or_whole: bool = False
) -> decoded.ImageSet:
    """A source with no splits counts as its own "train", or with `or_whole` as any split."""
    with on_this_machine(), quiet_logging():
        images = decoded.load(open_source(name, split, tfds_dir), target)
    if images.split is None and split != "train" and not or_whole:
        raise UserError(f"'{name}' is not divided into splits, so it has no '{split}'. Leave the split out.")
    return images


def open_source(name: str, split: str = "train", tfds_dir: str | None = None) -> Source:
    if name.startswith("packaged:"):
        return _packaged(name.removeprefix("packaged:"), split)
    path = files.normalise(name)
    if files.is_folder(path):
        return _folder(files.absolute(path), split)
    if files.exists(path):
        return _file(files.absolute(path), split)
    if "*" in path and (records := list(filter(RECORD_FILE.search, files.matching(files.absolute(path))))):
        return RecordSource(files.absolute(path), split, records)
    if name.startswith("tfds:") or TFDS_NAME.fullmatch(name):
        from ddpm.data import tfds  # takes seconds to import

        if name.startswith("tfds:") or tfds_dir or tfds.is_registered(name):
            return tfds.by_name(name.removeprefix("tfds:"), split, tfds_dir)
        raise UserError(f"There is no file, folder or tensorflow-datasets set called '{name}'. Check the name.")
    remedy = "Patterns work only for TFRecords; give the folder" if "*" in name else "Check the path"
    raise UserError(f"There is no file or folder '{name}'. {remedy}.")


def is_path(name: str) -> bool:
    """Rather than the name of a public data set."""
    named = name.startswith(("packaged:", "tfds:"))
    return not named and (files.exists(files.normalise(name)) or not TFDS_NAME.fullmatch(name))


def located(name: str) -> str:
    """The same source, named so that it is found from any working folder."""
    return files.absolute(files.normalise(name)) if is_path(name) else name


def _packaged(name: str, split: str) -> Source:
    known = [path.stem for path in PACKAGED.glob("*.npz")]
    if name not in known:
        raise UserError(f"No data set '{name}' comes with the package. {suggestion(name, known)}")
    return NpzSource(str(PACKAGED / f"{name}.npz"), split)


def _file(path: str, split: str) -> Source:
    name = os.path.basename(path).lower()
    if kind := BY_EXTENSION.get(os.path.splitext(name)[1]):
        return kind(path, split)
    if RECORD_FILE.search(name):
        return RecordSource(path, split, [path])
    if re.search(r"(idx\d?|ubyte)(\.gz)?$", name):
        return IdxSource(path, split)
    remedy = "Give its folder" if looks_like_image(name) else "Give a folder, .zip, .npz, .npy, IDX or TFRecord file"
    raise UserError(f"'{path}' is not a set of images that can be read. {remedy}.")


def _folder(path: str, split: str) -> Source:
    names = [name for name in files.names_in(path) if not is_litter(name)]
    if {"dataset_info.json", "features.json"} <= set(names):
        from ddpm.data import tfds

        return tfds.by_folder(path, split)
    if records := [os.path.join(path, name) for name in names if RECORD_FILE.search(name)]:
        return RecordSource(path, split, records)
    if idx := [name for name in names if IDX_IMAGES.search(name)]:
        prefixes = ("t10k-", "test-") if split == "test" else (f"{split}-",)
        chosen = {name.removesuffix(".gz"): name for name in idx if any(prefix in name for prefix in prefixes)}
        if len(chosen) != 1:
            raise UserError(f"'{path}' has no single IDX file for the split '{split}'. Name one of {idx[:6]}.")
        return IdxSource(os.path.join(path, *chosen.values()), split, has_splits=True)
    return FolderSource(path, split)
