"""Arrays too large for memory, as local files of equal-sized rows."""

import copy
import errno
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import numpy.typing as npt

CHUNK_BYTES = 2**24


class Rows:
    """The first `count` rows of a file. It is held open, so clearing the cache doesn't stop a run, and it is read
    rather than mapped, so memory stays flat."""

    _whole: "Rows"
    """Keeps the file open for a part of it."""

    def __init__(self, path: Path, count: int, shape: Sequence[int], dtype: npt.DTypeLike) -> None:
        self.path, self.count, self.shape, self.dtype = path, count, tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._chosen, self._written = np.arange(count), os.fstat(self._descriptor).st_mtime_ns

    def choose(self, indices: np.ndarray) -> Self:
        """Only those rows, of the same open file."""
        part = copy.copy(self)
        part.count, part._chosen, part._whole = len(indices), self._chosen[indices], self
        return part

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape), self.dtype)
        places = zip(rows, self._chosen[np.asarray(indices, int)].tolist(), strict=True)
        found = sum(os.preadv(self._descriptor, [row.data], index * self._row_bytes) for row, index in places)
        if found != rows.nbytes or os.fstat(self._descriptor).st_mtime_ns != self._written:
            raise OSError(errno.EIO, "A cached file was changed while it was in use", str(self.path))
        return rows

    def chunks(self, indices: Sequence[int] | np.ndarray | None = None) -> Iterator[np.ndarray]:
        """All rows, or the given ones, a few megabytes at a time."""
        indices = range(self.count) if indices is None else indices
        step = CHUNK_BYTES // self._row_bytes + 1
        return (self.read(indices[start : start + step]) for start in range(0, len(indices), step))
