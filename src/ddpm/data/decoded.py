"""A source decoded once into a local file of raw pixels, from which any image is one read away."""

import array
import contextlib
import dataclasses
import hashlib
import json
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ddpm.data.containers import installed_extras
from ddpm.data.image_set import Facts, ImageSet
from ddpm.data.labels import in_order
from ddpm.data.source import Source
from ddpm.data.targets import Target
from ddpm.data.values import Extremes, Survey
from ddpm.errors import UserError, option
from ddpm.io import cache, files
from ddpm.io.rows import StoredRows
from ddpm.system import progress

# Raise this when decoding or the entry's layout changes; older entries are then made again.
CACHE_VERSION = 5
ENTRY_FILES = ("pixels", "columns.npz", "facts.json")


class CachedSet(ImageSet):
    """Images that are to be cropped are stored whole. Each counts as the patches that fit in it side by side."""

    def __init__(self, name: str, entry: Path) -> None:
        super().__init__(name, Facts(**json.loads((entry / "facts.json").read_bytes())))
        self._file = StoredRows(entry / "pixels", self.count, self.shape, self.dtype)
        self.path, self.cache_bytes = self._file.path, self._file.path.stat().st_size
        with np.load(entry / "columns.npz") as columns:
            self._classes, self._sizes, self._checksums = (columns[key] for key in ("labels", "own_sizes", "checksums"))
        if self.patches_of is not None:
            self._patches = (self._sizes // self.shape[:2]).prod(axis=1)
            self._firsts, self._starts = (np.cumsum(n) - n for n in (self._patches, self._sizes.prod(axis=1)))

    def count_among(self, others: ImageSet) -> int:
        order = np.argsort(self._checksums)
        checksums = self._checksums[order]

        def is_among(image: np.ndarray) -> bool:
            checksum = np.uint32(zlib.crc32(image.tobytes()))
            candidates = order[checksums.searchsorted(checksum) : checksums.searchsorted(checksum, "right")]
            return any(np.array_equal(self._read(index[None], None)[0], image) for index in candidates)

        return sum(is_among(image) or is_among(image[:, ::-1]) for chunk in others.chunks() for image in chunk)

    def _labels(self) -> np.ndarray:
        return self._classes if self.patches_of is None else np.repeat(self._classes, self._patches)

    def _own_sizes(self) -> np.ndarray:
        return self._sizes if self.patches_of is None else np.repeat(self._sizes, self._patches, axis=0)

    def _read(self, numbers: np.ndarray, places: np.ndarray | None) -> np.ndarray:
        if self.patches_of is None:
            return self._file.read(numbers)
        (height, width, channels), images = self.shape, np.searchsorted(self._firsts, numbers, "right") - 1
        sizes = self._sizes[images]
        if places is None:
            top, left = np.multiply(
                np.divmod(numbers - self._firsts[images], sizes[:, 1] // width), [[height], [width]]
            )
        else:
            top, left = (places * (sizes - [height - 1, width - 1])).astype(int).T
        starts = (self._starts[images] + left)[:, None] + (top[:, None] + np.arange(height)) * sizes[:, 1:]
        lines = np.empty((len(numbers) * height, width, channels), self.dtype)
        self._file.fill(lines, starts.ravel() * channels * self.dtype.itemsize)
        return lines.reshape(-1, *self.shape)


def find(source: Source, asked: Target) -> CachedSet | None:
    """The images, if they have been decoded before."""
    if not source.is_kept:
        return None
    fingerprint, target = _fingerprint(source), asked
    if not asked.is_settled:
        with cache.locked(note := _note(source, asked, fingerprint)):
            if not cache.is_intact(note):
                return None
            target = _as_target(json.loads(files.read(str(note))))
    with cache.locked(entry := _entry(source, target)):
        return CachedSet(source.name, entry) if _is_whole(entry, fingerprint) else None


def make(source: Source, asked: Target) -> CachedSet:
    """What `asked` leaves to the images is guessed from the first few, and checked against all as they are decoded."""
    fingerprint, target, is_last = _fingerprint(source), _first_guess(source, asked), False
    while True:
        images, better = None, target
        with cache.locked(entry := _entry(source, target)):
            if not (asked.is_settled and _is_whole(entry, fingerprint)):  # another process may just have made it
                shutil.rmtree(entry, ignore_errors=True)  # a run that is reading the old pixels holds them open
                try:
                    better = _decode(source, asked, target, entry, is_last)
                except BaseException:
                    shutil.rmtree(entry, ignore_errors=True)
                    raise
            if better == target:
                (entry / fingerprint).touch()
                images = CachedSet(source.name, entry)
        if not (images and source.is_kept):
            cache.remove(entry)
        if images:
            break
        target, is_last = better, True
    if source.is_kept and not asked.is_settled:
        with cache.intact(
            _note(source, asked, fingerprint), lambda path: files.write(path, json.dumps(target).encode())
        ):
            pass
    return images


def _fingerprint(source: Source) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, source.fingerprint(), installed_extras()]).encode()).hexdigest()


def _entry(source: Source, target: Target) -> Path:
    """It goes by the settled target, so that a run's stored settings lead to the entry that its first ones made."""
    name = [source.name, source.split, source.without_validation] if source.is_kept else uuid.uuid4().hex
    return cache.path_for("images", [name, target._replace(finds_grey=True)])


def _note(source: Source, asked: Target, fingerprint: str) -> Path:
    """It says how the images settled the target."""
    return cache.path_for("indexes", [source.name, source.split, source.without_validation, asked, fingerprint])


def _is_whole(entry: Path, fingerprint: str) -> bool:
    return (entry / fingerprint).exists() and all(cache.is_intact(entry / part) for part in ENTRY_FILES)


def _first_guess(source: Source, asked: Target) -> Target:
    if asked.is_settled:
        return asked
    with contextlib.closing(source.read(asked)) as chunks:  # type: ignore[type-var]
        survey = next((chunk.survey for chunk in chunks if chunk.survey.types), None)
    return asked.settled(survey) if survey else asked


def _as_target(fields: list[Any]) -> Target:
    return Target(*(tuple(field) if isinstance(field, list) else field for field in fields))  # type: ignore[arg-type]


def _decode(source: Source, asked: Target, target: Target, entry: Path, is_last: bool) -> Target:
    """Returns the target that suits all the images. The entry is finished only if that is `target`, or it `is_last`."""
    shape, digest, checksum, survey, extremes = None, hashlib.sha256(), 0, Survey(), Extremes()
    labels, own_sizes, checksums = array.array("i"), array.array("q"), array.array("I")
    skipped: list[tuple[str, str]] = []
    unlabelled: list[str] = []
    with files.writing(str(entry / "pixels")) as pixels, progress.bar("Reading images", None, "image") as bar:
        for chunk in source.read(target):
            for image in chunk.images:
                own = (*target.size, image.shape[2]) if target.crop and target.size else image.shape
                if shape is None:
                    shape, bar.total = own, source.count
                    cache.check_space(entry.parent, (source.count or 0) * image.nbytes * (not target.crop))
                if own != shape:
                    raise UserError(
                        f"The images in '{source.name}' differ in shape: {shape} and {own}. Give {option.image_size}."
                    )
                content = image.tobytes()
                pixels.write(content)
                digest.update(content)
                checksum = zlib.crc32(content, checksum)
                checksums.extend(map(zlib.crc32, [content] if own == image.shape else _patches(image, own)))
                extremes.add(image)
            labels.extend([] if chunk.labels is None else map(int, chunk.labels))
            own_sizes.extend(int(side) for size in chunk.own_sizes for side in size)
            skipped += chunk.skipped
            survey, unlabelled = survey + chunk.survey, unlabelled or [*chunk.unlabelled]
            bar.update(len(chunk.images) + len(chunk.skipped))
    if survey.types and not is_last and (better := asked.settled(survey)) != target:
        return better
    if shape is None:
        example = f" {len(skipped)} skipped, such as {skipped[0][0]!r}: {skipped[0][1]}." if skipped else ""
        raise UserError(
            f"There is no readable image in '{source.name}'.{example} {source.holds or 'Check the path.'} "
            "docs/data.md lists what can be read."
        )
    if asked.levels and not (survey.levels is not None and survey.levels <= set(asked.levels)):
        other = f"such as {min(survey.levels - set(asked.levels)):g}" if survey.levels else "too many to be labels"
        raise UserError(f"'{source.name}' holds values that data.levels lacks, {other}. Correct that, or set it to [].")
    digest.update(str(shape).encode())
    sizes = np.reshape(own_sizes, (-1, 2))
    classes = in_order(source.classes) if len(labels) == len(sizes) else []
    numbers = {name: number for number, name in enumerate(classes)}
    places = np.array([numbers[source.classes[label]] for label in labels if classes], np.int32)
    with files.writing(str(entry / "columns.npz")) as file:
        np.savez(file, labels=places, own_sizes=sizes, checksums=checksums)
    no_labels = source.no_labels or (f"{unlabelled[0]!r} has none" if source.classes and unlabelled else None)
    values, split = extremes.values(str(target.dtype), target.levels or ()), source.split if source.has_splits else None
    described = classes, no_labels, source.left_out, skipped, len(sizes) if target.crop else None
    facts = Facts(
        len(checksums), shape, values, digest.hexdigest(), split, *described, survey.remarks(str(target.dtype))
    )
    files.write(str(entry / "facts.json"), json.dumps(dataclasses.asdict(facts)).encode())
    for name in ENTRY_FILES:
        cache.seal(entry / name, checksum if name == "pixels" else None)
    return target


def _patches(image: np.ndarray, shape: tuple[int, ...]) -> list[bytes]:
    tops, lefts = (range(0, own - side + 1, side) for own, side in zip(image.shape[:2], shape, strict=False))
    return [image[top : top + shape[0], left : left + shape[1]].tobytes() for top in tops for left in lefts]
