"""A set that is too large for the cache, read where it lies, a block at a time."""

import functools
import hashlib
import io
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ddpm.data.image_set import Facts, ImageSet
from ddpm.data.labels import in_order
from ddpm.data.source import THREADS, Blocks, Encoded, Source, attempt, decode_all
from ddpm.data.targets import Target
from ddpm.data.values import Extremes, Survey, Values
from ddpm.errors import UserError, first_line
from ddpm.io import cache, files
from ddpm.system import progress

# A batch draws on as many blocks as fit in this much memory, and on no fewer than `FEWEST_BLOCKS`.
MEMORY_BYTES, FEWEST_BLOCKS = 2**30, 8
# What the images are like is judged from this many, in blocks that are spread over the set.
SURVEYED_IMAGES, SURVEYED_BYTES = 128, 2**27
READING_THREADS = 32
# An unreadable image gives way to the next, up to this many times in a row.
MOST_STAND_INS = 64


class StreamedSet(ImageSet):
    def __init__(self, source: Source, blocks: Blocks, target: Target, facts: Facts) -> None:
        super().__init__(source.name, facts)
        self._blocks, self._target, self._own_classes = blocks, target, source.classes
        self.block_sizes, self._firsts = blocks.counts, np.cumsum(blocks.counts) - blocks.counts
        self.blocks_in_memory = max(FEWEST_BLOCKS, MEMORY_BYTES * len(blocks.counts) // max(blocks.total_bytes, 1))
        self._held: dict[int, Sequence[Encoded]] = {}
        self._reported: set[str] = set()
        self._reading, self._decoding = ThreadPoolExecutor(READING_THREADS), ThreadPoolExecutor(THREADS)

    def _labels(self) -> np.ndarray | None:
        return self._ordered_labels

    @functools.cached_property
    def _ordered_labels(self) -> np.ndarray | None:
        labels, places = self._blocks.labels(), {name: place for place, name in enumerate(self.classes)}
        return None if labels is None else np.array([places[name] for name in self._own_classes], np.int32)[labels]

    def _own_sizes(self) -> np.ndarray:
        return np.broadcast_to(self.shape[:2], (self._blocks.counts.sum(), 2))

    def _read(self, numbers: np.ndarray, places: np.ndarray | None) -> np.ndarray:
        """It keeps the blocks that it last used, as the next batch takes its images from nearly the same ones."""
        images, blocks = np.empty((len(numbers), *self.shape), self.dtype), self._block_of(numbers)
        places = np.full((len(numbers), 2), 0.5) if places is None else places

        def put(index: int) -> None:
            pixels = self._decode(numbers[index])
            top, left = (places[index] * (np.subtract(pixels.shape, self.shape)[:2] + 1)).astype(int)
            images[index] = pixels[top : top + self.shape[0], left : left + self.shape[1]]

        needed = np.unique(blocks)
        for part in np.array_split(needed, math.ceil(len(needed) / (2 * self.blocks_in_memory)) or 1):
            held = self._held = {at: block for at, block in self._held.items() if at in part}
            missing = [at for at in part.tolist() if at not in held]
            self._held = held | dict(zip(missing, self._reading.map(self._blocks.read, missing), strict=True))
            list(self._decoding.map(put, np.flatnonzero(np.isin(blocks, part))))
        return images

    def _block_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._firsts, numbers, "right") - 1

    def _decode(self, number: np.integer) -> np.ndarray:
        """The count is fixed before the images are read, so one that turns out unreadable can't just be left out."""
        labels = vars(self).get("_ordered_labels")
        for _ in range(MOST_STAND_INS):
            at = int(self._block_of(np.array(number)))
            example = (self._held.get(at) or self._blocks.read(at))[number - self._firsts[at]]
            result = attempt(example, self._target)
            if (
                isinstance(result, list)
                and len(result) == 1
                and (self._target.size or result[0].pixels.shape == self.shape)
            ):
                return result[0].pixels
            if isinstance(result, list):
                raise UserError(f"{example.name!r} is not one image like the others. Set data.stream=false.")
            if example.name not in self._reported:
                self._reported.add(example.name)
                progress.say(f"Using the next image for {progress.printable(example.name)}: {first_line(result)}")
            alike = None if labels is None else np.flatnonzero(labels == labels[number])  # its label must stay true
            after = (number + 1) % self._blocks.counts.sum()
            number = after if alike is None else alike[np.searchsorted(alike, after) % len(alike)]
        raise UserError(f"Many images in a row in '{self.name}' can't be read. Get a fresh copy of it.")


def load(source: Source, asked: Target, always: bool, has_range: bool) -> StreamedSet | None:
    """None if the source has no blocks or, unless `always`, if it would fit in the cache."""
    if (blocks := source.blocks()) is None or not len(blocks.counts):
        return None
    examples, count = _some_examples(blocks), int(blocks.counts.sum())
    survey = sum((chunk.survey for chunk in decode_all(examples, asked)), Survey())
    target = asked.settled(survey) if survey.types else asked
    images = [image for chunk in decode_all(examples, target) for image in chunk.images]
    has_stacks = len(images) > len(examples)  # then the number of images can't be told without reading all
    if (
        not images
        or has_stacks
        or (not always and cache.has_room_for(int(np.mean([i.nbytes for i in images]) * count)))
    ):
        return None
    values, shape = Values(str(target.dtype)), (*(target.size or images[0].shape[:2]), images[0].shape[2])
    if target.levels or (target.dtype != "uint8" and not has_range):
        values = _all_values(source, blocks, asked, target)
    target = target._replace(dtype=values.dtype, levels=tuple(values.levels), finds_grey=True)
    digest = hashlib.sha256(json.dumps([count, blocks.total_bytes, target]).encode())
    for example in examples:
        with example.open() as file:
            digest.update(file.read())
    classes = [] if source.no_labels else in_order(source.classes)
    described = source.split if source.has_splits else None, classes, source.no_labels, source.left_out
    facts = Facts(count, shape, values, digest.hexdigest(), *described, patches_of=count if target.crop else None)
    return StreamedSet(source, blocks, target, facts)


def _some_examples(blocks: Blocks) -> list[Encoded]:
    """The same ones however the set is divided into small blocks, so that its digest holds when it is moved."""
    ends, count = np.cumsum(blocks.counts), int(blocks.counts.sum())
    numbers = np.unique(np.linspace(0, count - 1, SURVEYED_IMAGES, dtype=int))
    if blocks.total_bytes / len(ends) > SURVEYED_BYTES / FEWEST_BLOCKS:
        numbers = np.unique(
            np.concatenate([np.arange(count)[: SURVEYED_IMAGES // 2], np.arange(count)[-SURVEYED_IMAGES // 2 :]])
        )
    owners = np.searchsorted(ends, numbers, "right")

    def read(at: int) -> list[Encoded]:
        block = blocks.read(at)
        return [_held_alone(block[number - ends[at]]) for number in numbers[owners == at]]

    with ThreadPoolExecutor(FEWEST_BLOCKS) as pool:
        return [example for found in pool.map(read, np.unique(owners).tolist()) for example in found]


def _held_alone(example: Encoded) -> Encoded:
    """It would otherwise keep its whole block in memory."""
    with example.open() as file:
        return example._replace(open=functools.partial(io.BytesIO, file.read()))


def _all_values(source: Source, blocks: Blocks, asked: Target, target: Target) -> Values:
    """A range or a list of labels must hold for every image, so this takes a pass over all. It is cached."""
    if asked.levels:
        return Values(str(target.dtype), None, asked.levels)

    def measure(path: str) -> None:
        extremes, survey = Extremes(), Survey()
        examples = (example for at in range(len(blocks.counts)) for example in blocks.read(at))
        with progress.bar("Finding the range (set data.range to skip this)", int(blocks.counts.sum()), "image") as bar:
            for chunk in decode_all(examples, target if target.dtype == "uint8" else target._replace(dtype="float32")):
                survey += chunk.survey
                for image in chunk.images:
                    extremes.add(image)
                bar.update(len(chunk.images))
        whole = asked.settled(survey)
        files.write(path, json.dumps(extremes.values(str(whole.dtype), whole.levels or ())).encode())

    with cache.intact(
        cache.path_for("indexes", [source.name, source.split, source.fingerprint(), asked]), measure
    ) as path:
        return Values(*json.loads(files.read(path)))
