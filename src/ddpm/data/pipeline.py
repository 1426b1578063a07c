"""The one `tf.data` pipeline: a stream of image numbers, read a batch at a time."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ddpm.data.image_set import ImageSet
from ddpm.errors import UserError
from ddpm.io.rows import Rows
from ddpm.system.randomness import Purpose


def training_batches(
    images: ImageSet,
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

    images = copy.copy(images)  # a streamed set holds the blocks that one pipeline is reading

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        if images.block_sizes is None or images.block_sizes.max() == 1:
            # Sorting raw bits, unlike `Generator.permutation`, is promised to stay the same in every NumPy release.
            return np.argsort(_bits(images.count, seed, Purpose.SHUFFLE, epoch), kind="stable")
        return _order_by_blocks(images.block_sizes, min(images.blocks_in_memory, batch_size), batch_size, seed, epoch)

    def fetch(step: int) -> list[np.ndarray]:
        epochs, places = np.divmod(step * batch_size + np.arange(batch_size)[share], images.count)
        chosen = np.concatenate([order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])
        if images.patches_of is None:
            pixels = images.read(chosen)
        else:
            corners = (_bits(2 * batch_size, seed, Purpose.CROP, step) >> np.uint64(32)) / 2**32
            pixels = images.read(chosen, corners.reshape(-1, 2)[share])
        return [pixels, *(values[chosen] for values in (conditions or {}).values())]

    return _read(images, tf.data.Dataset.counter(first_step), fetch, len(range(batch_size)[share]), conditions or {})


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """TensorFlow wraps what goes wrong in reading a batch in an error of its own, pages long. This unwraps it."""
    try:
        yield
    except tf.errors.OpError as error:
        if not (
            found := re.search(r"^(?:.* )?(UserError|OSError|FileNotFoundError): (.*)", error.message, re.MULTILINE)
        ):
            raise
        raise (UserError if found[1] == "UserError" else OSError)(found[2]) from None


def _bits(count: int, *key: int) -> np.ndarray:
    return np.random.Philox(np.random.SeedSequence(key)).random_raw(count)


def _order_by_blocks(sizes: np.ndarray, lanes: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """The blocks are shuffled, as are the images in each, and dealt out to lanes. A lane fills its own part of every
    batch from one block after another. So each block is read once an epoch, and only by the host that has its lane."""
    count = int(sizes.sum())
    of_images, of_blocks = np.split(_bits(count + len(sizes), seed, Purpose.SHUFFLE, epoch), [count])
    lane_of_place = (epoch * count + np.arange(count)) % batch_size * lanes // batch_size
    order = np.empty(count, int)
    order[np.argsort(lane_of_place, kind="stable")] = np.lexsort([of_images, np.repeat(of_blocks, sizes)])
    return order


def evaluation_batches(
    images: Rows, batch_size: int, start: int = 0, stop: int | None = None, share: slice = slice(None)
) -> tf.data.Dataset:
    """Images `start` to `stop` once each: this host's images and numbers, and the whole batch's padding mask."""
    stop = images.count if stop is None else stop
    offsets = np.arange(batch_size)
    firsts = tf.data.Dataset.range(start, stop, batch_size)

    def fetch(first: int) -> list[np.ndarray]:
        return [images.read(np.minimum(first + offsets[share], stop - 1))]

    batches = _read(images, firsts, fetch, len(offsets[share]), {})
    describe = tf.autograph.experimental.do_not_convert(
        lambda batch, first: (batch[0], first + offsets[share], first + offsets < stop)
    )
    return tf.data.Dataset.zip(batches, firsts).map(describe)


def _read(
    images: Rows,
    positions: tf.data.Dataset,
    fetch: Callable[[int], list[np.ndarray]],
    size: int,
    conditions: Mapping[str, np.ndarray],
) -> tf.data.Dataset:
    # Float32 holds 16-bit values exactly, and every device takes it.
    dtypes = [
        np.dtype(np.uint8 if images.dtype == np.uint8 else np.float32),
        *(values.dtype for values in conditions.values()),
    ]
    shapes = [images.shape, *(values.shape[1:] for values in conditions.values())]

    def fetch_typed(position: np.ndarray) -> list[np.ndarray]:
        return [part.astype(dtype, copy=False) for part, dtype in zip(fetch(int(position)), dtypes, strict=True)]

    def read(position: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        fetched = tf.nest.flatten(tf.numpy_function(fetch_typed, [position], dtypes))
        pixels, *others = (tf.ensure_shape(part, [size, *shape]) for part, shape in zip(fetched, shapes, strict=True))
        return pixels, dict(zip(conditions, others, strict=True))

    # There is nothing to tune, and closing an iterator waits up to a minute for the tuner's thread to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    return positions.map(tf.autograph.experimental.do_not_convert(read)).prefetch(4).with_options(options)
