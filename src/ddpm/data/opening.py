"""From what the user typed to the source that reads it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ddpm.config import DataConfig
from ddpm.data import decoded, streamed
from ddpm.data.arrays import IDX_IMAGES, IdxSource, MemorySource, NpySource, NpzSource
from ddpm.data.containers import EXTENSIONS
from ddpm.data.folders import FolderSource, OneFile, ZipSource, image_paths, is_litter, looks_like_image
from ddpm.data.image_set import ImageSet
from ddpm.data.records import RECORD_FILE, RecordSource
from ddpm.data.source import Source
from ddpm.data.splits import ALL, TRAIN
from ddpm.data.tables import is_table
from ddpm.data.targets import Target
from ddpm.data.tars import TAR_FILE, TarSource
from ddpm.errors import UserError, suggestion
from ddpm.io import files, outputs
from ddpm.system.runtime import on_this_machine, quiet_logging

PACKAGED = Path(__file__).with_name("packaged")
BY_EXTENSION: dict[str, Callable[[str, str], Source]] = {".npz": NpzSource, ".npy": NpySource, ".zip": ZipSource}
BY_EXTENSION |= {".tif": OneFile, ".tiff": OneFile}
# A folder of shards may hold this many pictures too, such as those of its README.
MOST_PICTURES_BESIDE_SHARDS = 3
TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")

Images = files.PathLike | np.ndarray


def load_images(
    images: Images,
    target: Target,
    split: str = TRAIN,
    tfds_dir: str | None = None,
    or_whole: bool = False,
    validation: str | None = None,
    stream: bool | None = None,
    has_range: bool = False,
) -> ImageSet:
    """A source with no splits counts as its own "train", or with `or_whole` as any split.

    Whatever part of the source is also the `validation` set is left out. `stream` is `DataConfig`'s, and if that
    `has_range`, a streamed set's own is not looked for.
    """
    with on_this_machine(), quiet_logging():
        source = (
            MemorySource(images, split)
            if isinstance(images, np.ndarray)
            else open_source(images, split, tfds_dir, validation, target.plain)
        )
        found: ImageSet | None = None if stream else decoded.find(source, target)
        if found is None and stream is not False and not target.plain:
            found = streamed.load(source, target, bool(stream), has_range)
        found = found or decoded.make(source, target)
    if found.split is None and split not in (TRAIN, ALL) and not or_whole:
        raise UserError(f"'{source.name}' is not divided into splits, so it has no '{split}'. Leave the split out.")
    return found


def training_images(data: DataConfig, array: np.ndarray | None = None) -> ImageSet:
    """The images that a run with these settings trains on. An `array` stands in for `data.source`."""
    source, validation = str(data.source) if array is None else array, data.validation and located(data.validation)
    reading = {"validation": validation, "stream": data.stream, "has_range": bool(data.range)}
    return load_images(source, Target.of(data), data.split, data.tfds_dir, **reading)  # type: ignore[arg-type]


def open_source(
    source: files.PathLike,
    split: str = TRAIN,
    tfds_dir: str | None = None,
    validation: str | None = None,
    plain: bool = False,
) -> Source:
    name = files.normalise(source)
    if name.startswith("packaged:"):
        return _packaged(name.removeprefix("packaged:"), split)
    path = files.absolute(name)
    if files.is_folder(path):
        return _folder(path, split, validation, plain)
    if files.exists(path):
        return _file(path, split)
    if "*" in name and (shards := _shards(path, split, files.matching(path), validation)):
        return shards
    if name.startswith("tfds:") or TFDS_NAME.fullmatch(name):
        from ddpm.data import tfds  # takes seconds to import

        if name.startswith("tfds:") or tfds_dir or tfds.is_registered(name):
            return tfds.by_name(name.removeprefix("tfds:"), split, tfds_dir)
        raise UserError(f"There is no file, folder or tensorflow-datasets set called '{name}'. Check the name.")
    remedy = (
        "Patterns work only for TFRecords, tar and parquet files; give the folder" if "*" in name else "Check the path"
    )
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
    if shards := _shards(path, split, [path], None):
        return shards
    if EXTENSIONS.search(name):
        return OneFile(path, split)
    if re.search(r"(idx\d?|ubyte)(\.gz)?$", name):
        return IdxSource(path, split)
    remedy = "Give its folder" if looks_like_image(name) else "docs/data.md lists the kinds that can"
    raise UserError(f"'{path}' is not a set of images that can be read. {remedy}.")


def _shards(name: str, split: str, paths: list[str], validation: str | None) -> Source | None:
    if records := list(filter(RECORD_FILE.search, paths)):
        return RecordSource(name, split, records, validation)
    if tables := [path for path in paths if path.lower().endswith(".parquet")]:
        from ddpm.data.parquet import ParquetSource  # slow to import

        return ParquetSource(name, split, tables, validation)
    archives = list(filter(TAR_FILE.search, paths))
    return TarSource(name, split, archives, validation) if archives else None


def _folder(path: str, split: str, validation: str | None, plain: bool) -> Source:
    if outputs.is_unfinished(path):
        raise UserError(f"The job that was writing '{path}' didn't finish. Run it again.")
    names = [name for name in files.names_in(path) if not is_litter(name)]
    if {"dataset_info.json", "features.json"} <= set(names):
        from ddpm.data import tfds

        return tfds.by_folder(path, split)
    if records := [os.path.join(path, name) for name in names if RECORD_FILE.search(name)]:
        return RecordSource(path, split, records, validation)
    if idx := [name for name in names if IDX_IMAGES.search(name)]:
        prefixes = ("t10k-", "test-") if split == "test" else (f"{split}-",)
        chosen = {name.removesuffix(".gz"): name for name in idx if any(prefix in name for prefix in prefixes)}
        if len(chosen) != 1:
            raise UserError(f"'{path}' has no single IDX file for the split '{split}'. Name one of {idx[:6]}.")
        return IdxSource(os.path.join(path, *chosen.values()), split, has_splits=True)
    folder = FolderSource(path, split, validation)
    paths = [member.path for member in folder.members()]
    packed = [os.path.join(path, name) for name in paths if TAR_FILE.search(name) or name.lower().endswith(".parquet")]
    if plain or not packed:
        return folder
    loose = image_paths(paths, plain)
    if len(loose) <= MOST_PICTURES_BESIDE_SHARDS and (shards := _shards(path, split, packed, validation)):
        shards.left_out = [*shards.left_out, *folder.left_out, *map(repr, [*loose, *filter(is_table, paths)])]
        return shards
    folder.left_out = [*folder.left_out, f"{len(packed):,} tar or parquet file(s)"]
    return folder
