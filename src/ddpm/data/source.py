"""What every kind of data source provides."""

import abc
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from ddpm.data.containers import decode_file
from ddpm.data.fitting import fit_arrays, surveyed
from ddpm.data.targets import NotAnImage, Picture, Target, Unreadable
from ddpm.data.values import Survey
from ddpm.errors import UserError, first_line, suggestion

# A chunk ends at either limit. A file may be a volume, or stay at its own size.
FILES_PER_CHUNK, BYTES_PER_CHUNK = 64, 2**25
THREADS = min(16, os.cpu_count() or 1)


@dataclasses.dataclass
class Chunk:
    images: Sequence[np.ndarray] | np.ndarray
    """HWC each, already made into the target."""
    labels: Sequence[int] | np.ndarray | None = None
    skipped: Sequence[tuple[str, str]] = ()
    """Each unusable image's name, and why."""
    own_sizes: Sequence[Sequence[int]] = ()
    """Each image's height and width in the source."""
    survey: Survey = dataclasses.field(default_factory=Survey)
    unlabelled: Sequence[str] = ()


class Encoded(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    label: int | None = None
    claims_to_be_image: bool = True
    """If not, and it isn't one, it is passed over in silence."""
    size: int = 0
    decode: Callable[[str, IO[bytes], Target], list[Picture]] = decode_file


class Blocks(NamedTuple):
    """A source as runs of examples, each of which can be read without the others. An example is one image."""

    counts: np.ndarray
    total_bytes: int
    read: Callable[[int], Sequence[Encoded]]
    labels: Callable[[], np.ndarray | None] = lambda: None
    """Every example's place among the source's classes. It may have to read the whole source."""


class Source(abc.ABC):
    """It is read from start to end into the cache or, if it has `blocks`, where it lies. Opening one is cheap."""

    has_splits = False
    """Known once it has been read. Without any, `split` is passed over."""
    is_kept = True
    """Whether its decoded copy stays in the cache for the next job."""
    count: int | None = None
    """How many images to expect, where that is known."""
    classes: Sequence[str] = ()
    no_labels: str | None = None
    """Why its labels can't be used."""
    left_out: Sequence[str] = ()
    """What the source holds beside the images that were read, such as its other splits."""
    without_validation = False
    """Whether a validation set that lies inside it is left out."""
    holds: str = ""
    """A sentence on what is in it, for when none of that can be read."""

    def __init__(self, name: str, split: str) -> None:
        self.name, self.split = name, split

    @abc.abstractmethod
    def fingerprint(self) -> Any:
        """Something JSON can hold that changes when the images do."""

    @abc.abstractmethod
    def read(self, target: Target) -> Iterator[Chunk]:
        """Every image, always in the same order."""

    def blocks(self) -> Blocks | None:
        return None


def array_chunk(name: str, images: np.ndarray, target: Target, labels: np.ndarray | None = None) -> Chunk:
    """Of NHWC images. None of them is skipped: all that they have in common is wrong with the rest too."""
    try:
        survey = surveyed(images, target)
        return Chunk(fit_arrays(images, target), labels, (), [images.shape[1:3]] * len(images), survey)
    except Unreadable as error:
        raise UserError(f"Can't use '{name}': {error}.") from None


def decode_all(items: Iterable[Encoded], target: Target) -> Iterator[Chunk]:
    waiting: list[Encoded] = []
    most = 2 * THREADS if target.crop else FILES_PER_CHUNK
    for item in items:
        waiting.append(item)
        if len(waiting) >= most or (len(waiting) >= THREADS and sum(each.size for each in waiting) > BYTES_PER_CHUNK):
            yield decode_chunk(waiting, target)
            waiting = []
    yield decode_chunk(waiting, target)


def attempt(item: Encoded, target: Target) -> list[Picture] | Exception:
    try:
        with item.open() as file:
            return item.decode(item.name, file, target)
    except (Unreadable, FileNotFoundError, PermissionError) as error:
        return error


def decode_chunk(items: Sequence[Encoded], target: Target) -> Chunk:
    """Decode files side by side. The decoders release the interpreter lock."""
    with warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        warnings.filterwarnings("ignore", module="PIL|pydicom|nibabel")  # remarks on metadata that name no file
        results = list(zip(items, pool.map(attempt, items, [target] * len(items)), strict=True))
    good = [(item, picture) for item, result in results if isinstance(result, list) for picture in result]
    skipped = [
        (item.name, str(result) if isinstance(result, Unreadable) else first_line(result))
        for item, result in results
        if isinstance(result, Exception) and (item.claims_to_be_image or not isinstance(result, NotAnImage))
    ]
    surveys = [picture.survey for _, picture in good] + [r.survey for _, r in results if isinstance(r, Unreadable)]
    return Chunk(
        [picture.pixels for _, picture in good],
        [item.label for item, _ in good if item.label is not None] or None,
        skipped,
        [picture.own_size for _, picture in good],
        sum(surveys, Survey()),
        [item.name for item, _ in good if item.label is None],
    )


def damaged(name: str, error: BaseException) -> UserError:
    return UserError(f"Can't read '{name}' ({first_line(error)}). It is damaged or of another kind; get a fresh copy.")


def check_split(name: str, split: str, splits: Sequence[str], remedy: str = "") -> None:
    if split not in splits:
        raise UserError(f"'{name}' has no split '{split}'. {suggestion(split, splits)}{remedy}")
