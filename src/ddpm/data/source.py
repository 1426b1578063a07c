"""What every kind of data source provides."""

import abc
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from ddpm.data.pictures import NotAnImage, Picture, Target, Unreadable, decode
from ddpm.errors import UserError, first_line, suggestion

FILES_PER_CHUNK = 64


@dataclasses.dataclass
class Chunk:
    images: Sequence[np.ndarray] | np.ndarray
    """uint8 HWC each, already made into the target."""
    labels: Sequence[int] | np.ndarray | None = None
    skipped: Sequence[tuple[str, str]] = ()
    """Each unusable image's name, and why."""
    own_sizes: Sequence[Sequence[int]] = ()
    """Each image's height and width in the source."""


class Source(abc.ABC):
    """Read once, from start to end, into the cache. Opening one is cheap."""

    has_splits = False
    """Known once it has been read. Without any, `split` is passed over."""
    is_kept = True
    """Whether its decoded copy stays in the cache for the next job."""
    count: int | None = None
    """How many images to expect, where that is known."""
    classes: Sequence[str] = ()
    left_out: Sequence[str] = ()
    """What the source holds beside the images that were read, such as its other splits."""

    def __init__(self, name: str, split: str) -> None:
        self.name, self.split = name, split

    @abc.abstractmethod
    def fingerprint(self) -> Any:
        """Something JSON can hold that changes when the images do."""

    @abc.abstractmethod
    def read(self, target: Target) -> Iterator[Chunk]:
        """Every image, always in the same order."""


class Encoded(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    label: int | None = None
    claims_to_be_image: bool = True
    """If not, and it isn't one, it is passed over in silence."""


def decode_chunk(items: Sequence[Encoded], target: Target) -> Chunk:
    """Decode image files side by side. Pillow releases the interpreter lock."""

    def attempt(item: Encoded) -> Picture | Exception:
        try:
            with item.open() as file:
                return decode(file, target)
        except (Unreadable, FileNotFoundError, PermissionError) as error:
            return error

    with warnings.catch_warnings(), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        warnings.filterwarnings("ignore", module="PIL")  # remarks on metadata that name no file
        results = list(zip(items, pool.map(attempt, items), strict=True))
    good = [(item, result) for item, result in results if isinstance(result, Picture)]
    labels = [item.label for item, _ in good if item.label is not None]
    skipped = [
        (item.name, first_line(result))
        for item, result in results
        if isinstance(result, Exception) and (item.claims_to_be_image or not isinstance(result, NotAnImage))
    ]
    return Chunk([image.pixels for _, image in good], labels or None, skipped, [image.own_size for _, image in good])


def damaged(name: str, error: BaseException) -> UserError:
    return UserError(f"Can't read '{name}' ({first_line(error)}). It is damaged or of another kind; get a fresh copy.")


def check_split(name: str, split: str, splits: Sequence[str], remedy: str = "") -> None:
    if split not in splits:
        raise UserError(f"'{name}' has no split '{split}'. {suggestion(split, splits)}{remedy}")
