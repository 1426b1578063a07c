"""Images in `.npz`, `.npy` and IDX files, streamed so that a file may be larger than memory."""

import abc
import contextlib
import dataclasses
import functools
import gzip
import io
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast, get_args

import numpy as np

from ddpm.config.schema import ValueType
from ddpm.data.labels import MAX_CLASSES
from ddpm.data.source import Chunk, Source, array_chunk, check_split, damaged
from ddpm.data.targets import Target
from ddpm.data.values import narrowest
from ddpm.errors import UserError, option
from ddpm.io import files

CHUNK_BYTES = 2**23
CHUNK_IMAGES = 256
NPZ_KEYS = {"arr_0": "arr_1", "images": "labels", "x": "y"}
IDX_IMAGES = re.compile(r"images[-.]idx3-ubyte(\.gz)?$")
READ_ERRORS = (ValueError, EOFError, struct.error, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)


@dataclasses.dataclass
class Stream:
    """An array whose header has been read."""

    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False

    def whole(self) -> np.ndarray:
        return self._next(self.shape[0]) if self.shape else np.empty(0)

    def chunks(self) -> Iterator[np.ndarray]:
        count = self.shape[0]
        fitting = CHUNK_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize)
        rows = count if self.fortran_order else max(1, min(fitting, CHUNK_IMAGES))
        for start in range(0, count, rows):
            yield self._next(min(rows, count - start))

    def _next(self, rows: int) -> np.ndarray:
        shape = (rows, *self.shape[1:])
        size = math.prod(shape) * self.dtype.itemsize
        content = self.file.read(size)
        if len(content) < size:
            raise EOFError("the file ends early")
        return np.frombuffer(content, self.dtype).reshape(shape, order="F" if self.fortran_order else "C")


class ArraySource(Source):
    @abc.abstractmethod
    def open_images(self) -> contextlib.AbstractContextManager[Stream]: ...

    @abc.abstractmethod
    def read_labels(self) -> np.ndarray | None: ...

    def fingerprint(self) -> Any:
        return files.version(self.name)

    def read(self, target: Target) -> Iterator[Chunk]:
        try:
            with self.open_images() as stream:
                to_nhwc = _layout(self.name, stream.shape, target.channels)
                self.count = stream.shape[0]
                labels = self._number(self.read_labels())
                convert, start = self._conversion(stream.dtype, target), 0
                for chunk in stream.chunks():
                    if (
                        chunk.dtype.kind == "f"
                        and not (finite := np.isfinite(chunk.reshape(len(chunk), -1)).all(1)).all()
                    ):
                        raise UserError(
                            f"Image {start + finite.argmin()} of '{self.name}' holds NaN or infinity. Replace those "
                            "values, as numpy.nan_to_num does."
                        )
                    own_labels = None if labels is None else labels[start : start + len(chunk)]
                    yield array_chunk(self.name, to_nhwc(convert(chunk)), target, own_labels)
                    start += len(chunk)
        except READ_ERRORS as error:
            raise damaged(self.name, error) from None

    def _conversion(self, dtype: np.dtype, target: Target) -> Callable[[np.ndarray], np.ndarray]:
        if dtype.kind not in "buif":
            raise UserError(f"'{self.name}' holds {dtype} values, not numbers. Save the images as uint8.")
        own = "float32" if dtype.kind == "f" else "uint8" if dtype.kind == "b" and not target.plain else dtype.name
        if own not in get_args(ValueType) and not target.plain:
            own = narrowest(*self._extremes)
        if own == "uint8" or target.dtype != "uint8" or target.levels:
            return lambda chunk: chunk.astype(own, copy=False)
        black, white = self._usual_range()
        return lambda chunk: np.rint((chunk.astype(np.float32) - black) * (255 / (white - black))).astype(np.uint8)

    @functools.cached_property
    def _extremes(self) -> tuple[float, float]:
        with self.open_images() as stream:
            extremes = np.array([(chunk.min(), chunk.max()) for chunk in stream.chunks()], np.float64)
        return extremes.min(), extremes.max()

    def _usual_range(self) -> tuple[int, int]:
        """The usual range that the values spread over, from its darkest quarter to past its middle."""
        low, high = self._extremes
        for black, white in [(0, 1), (-1, 1), (0, 255), (0, 65535)]:
            darkest, brightest = (np.array([low, high]) - black) / (white - black)
            if -1e-3 <= darkest <= 0.25 and 0.5 < brightest <= 1 + 1e-3:
                return black, white
        raise UserError(
            f"The values in '{self.name}' run from {low:g} to {high:g}, which is not clearly 0 to 1, -1 to 1, "
            "0 to 255 or 0 to 65535, so they can't be made into 8-bit pictures. Save the images as uint8."
        )

    def _number(self, labels: np.ndarray | None) -> np.ndarray | None:
        """Class numbers from numbers, names or one-hot rows. Sets `classes`."""
        if labels is None:
            return None
        if len(labels) != self.count:
            raise UserError(f"'{self.name}' has {self.count} images but {len(labels)} labels. Give one to each image.")
        labels = labels.reshape(len(labels), -1)
        if labels.dtype.kind in "US" and labels.shape[1] == 1:
            names, numbers = np.unique(labels[:, 0].astype(str), return_inverse=True)
            self.classes = names.tolist()
            return numbers
        if labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)[:, None]
        if labels.shape[1] > 1 or not np.isin(labels, np.arange(MAX_CLASSES)).all():
            return None  # attributes, measurements or "unknown" marks: not classes
        if labels.max() >= len(self.classes):
            self.classes = [str(number) for number in range(int(labels.max()) + 1)]
        return labels[:, 0].astype(np.int32)


class _MemoryStream(Stream):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(io.BytesIO(), array.shape, array.dtype)
        self._unread = array

    def _next(self, rows: int) -> np.ndarray:
        chunk, self._unread = self._unread[:rows], self._unread[rows:]
        return chunk


class MemorySource(ArraySource):
    """An array that was given in Python."""

    is_kept = False

    def __init__(self, array: np.ndarray, split: str) -> None:
        if array.dtype.hasobject:
            raise UserError("Give the images as one array of numbers, all of one size, or as a folder of files.")
        super().__init__("the given array", split)
        self._array = array

    def fingerprint(self) -> Any:
        return None

    def open_images(self) -> contextlib.AbstractContextManager[Stream]:
        return contextlib.nullcontext(_MemoryStream(self._array))

    def read_labels(self) -> None:
        return None


class NpySource(ArraySource):
    @contextlib.contextmanager
    def open_images(self) -> Iterator[Stream]:
        with files.opened(self.name) as file:
            yield _npy_stream(file)

    def read_labels(self) -> None:
        return None


class NpzSource(ArraySource):
    @contextlib.contextmanager
    def _archive(self) -> Iterator[tuple[zipfile.ZipFile, str]]:
        with files.opened(self.name) as file, zipfile.ZipFile(file) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            if "x_train" in keys:  # Keras's layout
                self.has_splits, splits = True, [key[2:] for key in keys if key.startswith("x_")]
                check_split(self.name, self.split, splits)
                keys = [f"x_{self.split}"]
            found = keys if len(keys) == 1 else [key for key in NPZ_KEYS if key in keys]
            if not found:
                raise UserError(f"'{self.name}' holds {keys[:8]}. Save the images as 'images' or 'arr_0'.")
            yield archive, found[0]

    @contextlib.contextmanager
    def open_images(self) -> Iterator[Stream]:
        with self._archive() as (archive, key), archive.open(f"{key}.npy") as member:
            yield _npy_stream(member)

    def read_labels(self) -> np.ndarray | None:
        with self._archive() as (archive, key):
            name = next(
                (n for n in (f"{NPZ_KEYS.get(key, 'y' + key[1:])}.npy", "labels.npy") if n in archive.namelist()), None
            )
            if name is None:
                return None
            if "classes.npy" in archive.namelist():
                with archive.open("classes.npy") as member:
                    self.classes = _npy_stream(member).whole().ravel().astype(str).tolist()
            with archive.open(name) as member:
                return _npy_stream(member).whole()


class IdxSource(ArraySource):
    """MNIST's format. The labels come from the file of the matching name beside it."""

    def __init__(self, path: str, split: str, has_splits: bool = False) -> None:
        super().__init__(path, split)
        self.has_splits = has_splits
        folder, name = os.path.split(path)
        labels = os.path.join(folder, name.replace("images", "labels").replace("idx3", "idx1"))
        self._labels = labels if "images" in name and files.exists(labels) else None

    def fingerprint(self) -> Any:
        return super().fingerprint(), self._labels and files.version(self._labels)

    def open_images(self) -> contextlib.AbstractContextManager[Stream]:
        return _idx_stream(self.name)

    def read_labels(self) -> np.ndarray | None:
        if self._labels is None:
            return None
        with _idx_stream(self._labels) as stream:
            return stream.whole()


def _npy_stream(file: IO[bytes]) -> Stream:
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise UserError("The array holds pickled Python objects, which are unsafe to load. Save a plain uint8 array.")
    return Stream(file, shape, dtype, fortran_order)


@contextlib.contextmanager
def _idx_stream(path: str) -> Iterator[Stream]:
    with files.opened(path) as raw:
        file = cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb")) if path.lower().endswith(".gz") else raw
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        dtypes = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
        if zero or code not in dtypes:
            raise ValueError("no IDX header")
        yield Stream(file, struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(dtypes[code]))


def _layout(name: str, shape: tuple[int, ...], channels: int | None) -> Callable[[np.ndarray], np.ndarray]:
    """The function that makes a chunk NHWC."""
    if 0 in shape:
        raise UserError(f"'{name}' holds no images: its array has shape {shape}.")
    if len(shape) == 3 and min(shape[1:]) > 4 and math.prod(shape[1:]) < 2**27:
        return lambda chunk: chunk[..., None]
    if len(shape) == 4 and math.prod(shape[1:]) < 2**29:
        for plausible in ((1, 2, 3, 4), (channels,)):
            first, last = shape[1] in plausible, shape[3] in plausible
            if last and (not first or shape[1] == shape[2]):
                return lambda chunk: chunk
            if first and (not last or shape[2] == shape[3]):
                return lambda chunk: chunk.transpose(0, 2, 3, 1)
    raise UserError(
        f"The array in '{name}' has shape {shape}, which is not clearly NHW, NHWC or NCHW images of under "
        "134 megapixels. Save it as [images, height, width, channels], and give more than four channels as "
        f"{option.channels} or data.channels."
    )
