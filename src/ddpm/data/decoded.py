"""A source decoded once into a local file of raw pixels, from which any image is one read away."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from ddpm import cache, files, progress
from ddpm.data.rows import Rows
from ddpm.data.source import Source
from ddpm.errors import UserError
from ddpm.images.reading import Target

# Raise this when decoding or the entry's layout changes; older entries are then made again.
CACHE_VERSION = 3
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
        self.labels: np.ndarray | None = np.load(entry / "labels.npy") if self.classes else None

    def subset(self, count: int) -> "ImageSet":
        """A fixed random choice, in order. The first images of a set sorted by class would all be of one class."""
        if count >= self.count:
            return self
        chosen = np.sort(np.random.RandomState(0).permutation(self.count)[:count])
        part = self.choose(chosen)
        part.digest, part.labels = f"{self.digest} {count}", None if self.labels is None else self.labels[chosen]
        return part

    def summary(self, most_skipped: int | None = SKIPPED_SHOWN) -> str:
        names = ", ".join(map(progress.printable, self.classes[:12])) + (", ..." if len(self.classes) > 12 else "")
        classes = f"{len(self.classes)} classes ({names})" if self.classes else "no classes"
        lines = [f"{self.count:,} images of {'x'.join(map(str, self.shape))}, {classes}, {len(self.skipped)} skipped"]
        lines[0] += f", from the split '{self.split}'" if self.split else ""
        lines += [f"  skipped {progress.printable(name)}: {why}" for name, why in self.skipped[:most_skipped]]
        if len(lines) <= len(self.skipped):
            lines.append("  ... `ddpm prepare` lists them all")
        return "\n".join(lines)


def load(source: Source, target: Target) -> ImageSet:
    entry = cache.path_for("images", [source.name, source.split, target])
    fingerprint = hashlib.sha256(json.dumps([CACHE_VERSION, source.fingerprint()]).encode()).hexdigest()
    with cache.locked(entry):
        if not (entry / fingerprint).exists():
            shutil.rmtree(entry, ignore_errors=True)  # a run that is reading the old pixels holds them open
            try:
                _decode(source, target, entry)
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            (entry / fingerprint).touch()
        return ImageSet(source.name, entry)


def _decode(source: Source, target: Target, entry: Path) -> None:
    count, shape, digest = 0, None, hashlib.sha256()
    labels: list[int] = []
    skipped: list[tuple[str, str]] = []
    with files.writing(str(entry / "pixels")) as pixels, progress.bar("Reading images", None, "image") as bar:
        for chunk in source.read(target):
            for image in chunk.images:
                if shape is None:
                    shape, bar.total = image.shape, source.count
                    cache.check_space(entry.parent, (source.count or 0) * image.size)
                if image.shape != shape:
                    raise UserError(
                        f"The images in '{source.name}' differ in shape: {shape} and {image.shape}. Give --image_size."
                    )
                content = image.tobytes()
                pixels.write(content)
                digest.update(content)
            count += len(chunk.images)
            labels += [] if chunk.labels is None else map(int, chunk.labels)
            skipped += chunk.skipped
            bar.update(len(chunk.images) + len(chunk.skipped))
    if shape is None:
        example = f" {len(skipped)} skipped, such as {skipped[0][0]!r}: {skipped[0][1]}." if skipped else ""
        raise UserError(f"There is no readable image in '{source.name}'.{example} Check the path and its files.")
    digest.update(str(shape).encode())
    with files.writing(str(entry / "labels.npy")) as file:
        np.save(file, np.array(labels, np.int32))
    classes = list(source.classes) if len(labels) == count else []
    facts = {"count": count, "shape": shape, "classes": classes, "skipped": skipped, "digest": digest.hexdigest()}
    facts["split"] = source.split if source.has_splits else None
    files.write(str(entry / "facts.json"), json.dumps(facts).encode())
