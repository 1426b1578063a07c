"""Arrays too large for memory, as local files of equal-sized rows."""

import abc
import errno
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

CHUNK_BYTES = 2**24


class Rows(abc.ABC):
    """Any of them can be read at any time."""

    def __init__(self, count: int, shape: Sequence[int], dtype: npt.DTypeLike) -> None:
        self.count, self.shape, self.dtype = count, tuple(shape), np.dtype(dtype)
        self.row_bytes = math.prod(shape) * self.dtype.itemsize

    @abc.abstractmethod
    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray: ...

    def chunks(self, indices: Sequence[int] | np.ndarray | None = None) -> Iterator[np.ndarray]:
        """All rows, or the given ones, a few megabytes at a time."""
        indices = range(self.count) if indices is None else indices
        step = CHUNK_BYTES // self.row_bytes + 1
        return (self.read(indices[start : start + step]) for start in range(0, len(indices), step))


class StoredRows(Rows):
    """The first `count` rows of a file. It is held open, so clearing the cache doesn't stop a run, and it is read
    rather than mapped, so memory stays flat."""

    def __init__(self, path: Path, count: int, shape: Sequence[int], dtype: npt.DTypeLike) -> None:
        super().__init__(count, shape, dtype)
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._written = os.fstat(self._descriptor).st_mtime_ns

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape), self.dtype)
        self.fill(rows, np.asarray(indices, int) * self.row_bytes)
        return rows

    def fill(self, parts: np.ndarray, offsets: np.ndarray) -> None:
        """Read each of the parts from its own offset in bytes."""
        places = zip(parts, offsets.tolist(), strict=True)
        found = sum(os.preadv(self._descriptor, [part.data], offset) for part, offset in places)
        if found != parts.nbytes or os.fstat(self._descriptor).st_mtime_ns != self._written:
            raise OSError(errno.EIO, "A cached file was changed while it was in use", str(self.path))
