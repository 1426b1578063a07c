"""Long computations that add their rows to a cache file as they go, and so continue after an interruption."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ddpm.io import cache
from ddpm.io.rows import StoredRows
from ddpm.system import distribute, progress


class Workspace:
    """Results not marked `keep` are deleted once the whole job has succeeded, and stay if it is interrupted."""

    def __init__(self, strategy: distribute.Strategy) -> None:
        self._strategy = strategy
        self._temporary: list[StoredRows] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: Any) -> None:
        for rows in [] if error else self._temporary:
            cache.remove(rows.path)
            rows.close()  # TensorFlow 2.19 holds on to whatever a data set has read from, and so to its disk space

    def rows(
        self,
        kind: str,
        key: Any,
        shape: Sequence[int],
        dtype: npt.DTypeLike,
        compute: Callable[[int], Iterable[np.ndarray]],
        keep: bool = False,
    ) -> StoredRows:
        """An array of `shape`. `compute(first)` yields its rows from `first` on; `key` is all that they depend on."""
        count, *row_shape = shape
        row_bytes = math.prod(row_shape) * np.dtype(dtype).itemsize
        # Workers that share a disk each have their own file, and all continue from the one that got least far.
        path = cache.path_for(kind, [key, shape, keep, distribute.local_replicas(self._strategy)[0]])
        with cache.locked(path), open(path, "ab") as file:
            done = int(distribute.from_all_hosts(self._strategy, cache.sealed_bytes(path) // row_bytes).min())
            if done < count:
                if done:
                    progress.say(f"Continuing from {done:,} of {count:,} {kind}")
                cache.check_space(path.parent, (count - done) * row_bytes)
                file.truncate(done * row_bytes)
                checksum = cache.crc32(path, done * row_bytes)
                for batch in compute(done):
                    content = np.asarray(batch, dtype).tobytes()
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                    cache.seal(path, checksum := zlib.crc32(content, checksum))
            rows = StoredRows(path, count, row_shape, dtype)
            if not keep:
                self._temporary.append(rows)
            return rows
