"""Random numbers as a function of (seed, purpose, step, example).

No generator has state, so a resumed run equals an unbroken one, replicas never share noise, and an example's
noise is the same at any batch size or replica count.
"""

import enum
import zlib
from collections.abc import Callable, Sequence

import tensorflow as tf


class Purpose(enum.IntEnum):
    """Stored runs resume with these numbers: add new ones, never renumber."""

    SHUFFLE = 0
    FLIP = 1
    TIMESTEP = 2
    TRAINING_NOISE = 3
    DROPOUT = 4
    STARTING_NOISE = 5
    SAMPLING_NOISE = 6
    EVALUATION_NOISE = 7
    EVALUATION_TIMESTEP = 8
    CALIBRATION = 9
    LABEL_DROPOUT = 10
    EDITING_NOISE = 11


Keys = Callable[[Purpose], tf.Tensor]
"""Gives each example of a batch its key for one purpose."""


def key(seed: tf.Tensor, purpose: Purpose, step: tf.Tensor, example: tf.Tensor) -> tf.Tensor:
    """Packs the four numbers, each under 2^31, into an int64 pair for each example."""
    seed, step, example = (tf.cast(value, tf.int64) for value in (seed, step, example))
    high = seed * 2**32 + int(purpose)
    low = step * 2**32 + example
    return tf.stack([tf.broadcast_to(high, tf.shape(low)), low], axis=-1)


def uniform(keys: tf.Tensor, shape: Sequence[int] = ()) -> tf.Tensor:
    """Float32 [B, *shape] in [0, 1), from B keys."""
    bits = tf.map_fn(lambda one: random_bits(one, shape), keys, fn_output_signature=tf.TensorSpec(shape, tf.int32))
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) * 2.0**-23


def normal(keys: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Standard normal [B, *shape], from B keys, by the inverse of the distribution function."""
    half_step = 2.0**-24
    return tf.math.ndtri(uniform(keys, shape) + half_step)


def dropout(x: tf.Tensor, rate: float, one_key: tf.Tensor, layer: str) -> tf.Tensor:
    """Keras's Dropout would give every replica the same mask, and its state isn't saved."""
    kept = random_bits(one_key, tf.shape(x), stream=zlib.crc32(layer.encode()) >> 1) >= int((rate - 0.5) * 2**32)
    return x * (tf.cast(kept, x.dtype) / (1 - rate))


def random_bits(one_key: tf.Tensor, shape: Sequence[int], stream: int = 0) -> tf.Tensor:
    """Philox's raw output, the same on every device. TensorFlow's seeding and its floats both differ under XLA."""
    counter = tf.bitcast(tf.stack([tf.constant(stream * 2**32, tf.int64), one_key[1]]), tf.uint64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.cast(shape, tf.int32),
        key=tf.bitcast(one_key[:1], tf.uint64),
        counter=counter,
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int32,
    )
