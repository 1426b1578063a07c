"""A source decoded once into a local file of raw pixels, from which any image is one read away."""

import array
import hashlib
import json
import shutil
import uuid
import zlib
from pathlib import Path

import numpy as np

from ddpm.data.labels import in_order
from ddpm.data.pictures import Target
from ddpm.data.source import Source
from ddpm.errors import UserError, option
from ddpm.io import cache, files
from ddpm.io.rows import Rows
from ddpm.system import progress

# Raise this when decoding or the entry's layout changes; older entries are then made again.
CACHE_VERSION = 4
ENTRY_FILES = ("pixels", "columns.npz", "facts.json")
SKIPPED_SHOWN = 20


class ImageSet(Rows):
    """Exactly the images that training and evaluation see."""

    def __init__(self, name: str, entry: Path) -> None:
        facts = json.loads((entry / "facts.json").read_bytes())
        super().__init__(entry / "pixels", facts["count"], facts["shape"], np.uint8)
        self.name = name
        self.classes: list[str] = facts["classes"]
        self.skipped: list[tuple[str, str]] = [tuple(pair) for pair in facts["skipped"]]
        self.split: str | None = facts["split"]
        """Which of its splits this is, if the source has any."""
        self.digest: str = facts["digest"]
        """Of the pixels in their order, wherever they came from."""
        self.left_out: list[str] = facts["left_out"]
        with np.load(entry / "columns.npz") as columns:
            self.labels: np.ndarray | None = columns["labels"] if self.classes else None
            self.own_sizes: np.ndarray = columns["own_sizes"]
            """Each image's height and width in the source."""
            self._checksums: np.ndarray = columns["checksums"]

    def subset(self, count: int) -> "ImageSet":
        """A fixed random choice, in order. The first images of a set sorted by class would all be of one class."""
        if count >= self.count:
            return self
        chosen = np.sort(np.random.RandomState(0).permutation(self.count)[:count])
        part = self.choose(chosen)
        part.digest, part.labels = f"{self.digest} {count}", None if self.labels is None else self.labels[chosen]
        part.own_sizes, part._checksums = self.own_sizes[chosen], self._checksums[chosen]
        return part

    def present_classes(self) -> list[str]:
        """The classes that have at least one image."""
        return [] if self.labels is None else [self.classes[number] for number in np.unique(self.labels)]

    def count_also_in(self, others: "ImageSet") -> int:
        """How many of these images are among `others`, pixel for pixel, as they are or mirrored."""
        order = np.argsort(others._checksums)
        checksums = others._checksums[order]

        def is_among(image: np.ndarray) -> bool:
            checksum = np.uint32(zlib.crc32(image.tobytes()))
            candidates = order[checksums.searchsorted(checksum) : checksums.searchsorted(checksum, "right")]
            return any(np.array_equal(others.read([index])[0], image) for index in candidates)

        return sum(is_among(image) or is_among(image[:, ::-1]) for chunk in self.chunks() for image in chunk)

    def summary(self, most_skipped: int | None = SKIPPED_SHOWN) -> str:
        names = ", ".join(map(progress.printable, self.classes[:12])) + (", ..." if len(self.classes) > 12 else "")
        classes = f"{len(self.classes)} classes ({names})" if self.classes else "no classes"
        lines = [f"{self.count:,} images of {'x'.join(map(str, self.shape))}, {classes}, {len(self.skipped)} skipped"]
        lines[0] += f", from the split '{self.split}'" if self.split else ""
        lines[0] += f"; not read: {', '.join(self.left_out)}" if self.left_out else ""
        lines += [f"  skipped {progress.printable(name)}: {why}" for name, why in self.skipped[:most_skipped]]
        if len(lines) <= len(self.skipped):
            lines.append("  ... `ddpm prepare` lists them all")
        return "\n".join(lines)


def load(source: Source, target: Target) -> ImageSet:
    entry = cache.path_for(
        "images", [source.name, source.split, target, source.left_out] if source.is_kept else uuid.uuid4().hex
    )
    fingerprint = hashlib.sha256(json.dumps([CACHE_VERSION, source.fingerprint()]).encode()).hexdigest()
    with cache.locked(entry):
        if not ((entry / fingerprint).exists() and all(cache.is_intact(entry / name) for name in ENTRY_FILES)):
            shutil.rmtree(entry, ignore_errors=True)  # a run that is reading the old pixels holds them open
            try:
                _decode(source, target, entry)
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            (entry / fingerprint).touch()
        images = ImageSet(source.name, entry)
    if not source.is_kept:
        cache.remove(entry)
    return images


def _decode(source: Source, target: Target, entry: Path) -> None:
    shape, digest, checksum = None, hashlib.sha256(), 0
    labels, own_sizes, checksums = array.array("i"), array.array("i"), array.array("I")
    skipped: list[tuple[str, str]] = []
    with files.writing(str(entry / "pixels")) as pixels, progress.bar("Reading images", None, "image") as bar:
        for chunk in source.read(target):
            for image in chunk.images:
                if shape is None:
                    shape, bar.total = image.shape, source.count
                    cache.check_space(entry.parent, (source.count or 0) * image.size)
                if image.shape != shape:
                    raise UserError(
                        f"The images in '{source.name}' differ in shape: {shape} and {image.shape}. "
                        f"Give {option.image_size}."
                    )
                content = image.tobytes()
                pixels.write(content)
                digest.update(content)
                checksums.append(zlib.crc32(content))
                checksum = zlib.crc32(content, checksum)
            labels.extend([] if chunk.labels is None else map(int, chunk.labels))
            own_sizes.extend(int(side) for size in chunk.own_sizes for side in size)
            skipped += chunk.skipped
            bar.update(len(chunk.images) + len(chunk.skipped))
    if shape is None:
        example = f" {len(skipped)} skipped, such as {skipped[0][0]!r}: {skipped[0][1]}." if skipped else ""
        raise UserError(f"There is no readable image in '{source.name}'.{example} Check the path and its files.")
    digest.update(str(shape).encode())
    classes = in_order(source.classes) if len(labels) == len(checksums) else []
    numbers = {name: number for number, name in enumerate(classes)}
    places = np.array([numbers[source.classes[label]] for label in labels if classes], np.int32)
    with files.writing(str(entry / "columns.npz")) as file:
        np.savez(file, labels=places, own_sizes=np.reshape(own_sizes, (-1, 2)), checksums=checksums)
    facts = {"shape": shape, "classes": classes, "skipped": skipped, "digest": digest.hexdigest()}
    facts |= {
        "count": len(checksums),
        "split": source.split if source.has_splits else None,
        "left_out": source.left_out,
    }
    files.write(str(entry / "facts.json"), json.dumps(facts).encode())
    for name in ENTRY_FILES:
        cache.seal(entry / name, checksum if name == "pixels" else None)
