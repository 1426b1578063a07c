"""Random numbers as a function of (seed, purpose, step, example).

No generator has state, so a resumed run equals an unbroken one, replicas never share noise, and an example's
noise is the same at any batch size or replica count.
"""

import enum
import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

PHILOX_MULTIPLIERS, PHILOX_KEY_STEPS, PHILOX_ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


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
    CROP = 12
    VERTICAL_FLIP = 13
    TURN = 14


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
    count = math.prod(shape)
    bits = tf.reshape(philox(keys, -(-count // 4))[:, :count], [-1, *shape])
    return tf.cast(tf.cast(bits & (2**23 - 1), tf.int32), tf.float32) * 2.0**-23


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


def philox(keys: tf.Tensor, blocks: int) -> tf.Tensor:
    """What `random_bits` gives for each of B keys, as uint64 [B, 4 * blocks]: Philox-4x32 (Salmon et al. 2011).

    TensorFlow's own operation takes one key, so it would need a loop over the examples.
    """
    low, half = tf.constant(2**32 - 1, tf.uint64), tf.constant(32, tf.uint64)
    words = tf.bitcast(keys, tf.uint64)[:, :, None]
    key0, word2 = tf.unstack(words & low, axis=1)
    key1, word3 = tf.unstack(tf.bitwise.right_shift(words, half), axis=1)
    word0, word1 = tf.constant(np.arange(blocks, dtype=np.uint64)), tf.constant(0, tf.uint64)
    for _ in range(PHILOX_ROUNDS):
        first, second = word0 * PHILOX_MULTIPLIERS[0], word2 * PHILOX_MULTIPLIERS[1]
        word0 = (tf.bitwise.right_shift(second, half) ^ word1 ^ key0) & low
        word2 = (tf.bitwise.right_shift(first, half) ^ word3 ^ key1) & low
        word1, word3, key0, key1 = second, first, key0 + PHILOX_KEY_STEPS[0], key1 + PHILOX_KEY_STEPS[1]
    return tf.reshape(tf.stack([word0, word1, word2, word3], axis=-1) & low, [-1, 4 * blocks])
