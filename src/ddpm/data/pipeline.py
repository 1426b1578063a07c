"""The one `tf.data` pipeline: a stream of image numbers, read from the cache a batch at a time."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from ddpm.io.rows import Rows
from ddpm.system.randomness import Purpose


def training_batches(
    images: Rows,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    share: slice = slice(None),
    conditions: Mapping[str, np.ndarray] | None = None,
) -> tf.data.Dataset:
    """This host's `share` of each global batch's images and conditions, without end.

    The epochs, each shuffled afresh, are laid end to end, and step n takes the n-th batch of them. So the step
    alone says where to resume, and a batch may span epochs.
    """

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        # Sorting raw bits, unlike `Generator.permutation`, is promised to stay the same in every NumPy release.
        bits = np.random.Philox(np.random.SeedSequence([seed, Purpose.SHUFFLE, epoch])).random_raw(images.count)
        return np.argsort(bits, kind="stable")

    def choose(step: int) -> np.ndarray:
        epochs, places = np.divmod(step * batch_size + np.arange(batch_size)[share], images.count)
        return np.concatenate([order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])

    return _read(images, tf.data.Dataset.counter(first_step), choose, len(range(batch_size)[share]), conditions or {})


def evaluation_batches(
    images: Rows, batch_size: int, start: int = 0, stop: int | None = None, share: slice = slice(None)
) -> tf.data.Dataset:
    """Images `start` to `stop` once each: this host's images and numbers, and the whole batch's padding mask."""
    stop = images.count if stop is None else stop
    offsets = np.arange(batch_size)
    firsts = tf.data.Dataset.range(start, stop, batch_size)
    batches = _read(images, firsts, lambda first: np.minimum(first + offsets[share], stop - 1), len(offsets[share]), {})
    describe = tf.autograph.experimental.do_not_convert(
        lambda batch, first: (batch[0], first + offsets[share], first + offsets < stop)
    )
    return tf.data.Dataset.zip(batches, firsts).map(describe)


def _read(
    images: Rows,
    positions: tf.data.Dataset,
    choose: Callable[[int], np.ndarray],
    size: int,
    conditions: Mapping[str, np.ndarray],
) -> tf.data.Dataset:
    dtypes = [images.dtype, *(values.dtype for values in conditions.values())]
    shapes = [images.shape, *(values.shape[1:] for values in conditions.values())]

    def fetch(position: np.ndarray) -> list[np.ndarray]:
        chosen = choose(int(position))
        return [images.read(chosen), *(values[chosen] for values in conditions.values())]

    def read(position: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        fetched = tf.nest.flatten(tf.numpy_function(fetch, [position], dtypes))
        pixels, *others = (tf.ensure_shape(part, [size, *shape]) for part, shape in zip(fetched, shapes, strict=True))
        return pixels, dict(zip(conditions, others, strict=True))

    # There is nothing to tune, and closing an iterator waits up to a minute for the tuner's thread to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    return positions.map(tf.autograph.experimental.do_not_convert(read)).prefetch(4).with_options(options)
