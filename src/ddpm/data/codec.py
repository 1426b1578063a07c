"""Between the user's pixel values and the network's."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


def from_pixels(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(images, tf.float32) / 127.5 - 1


def to_pixels(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.round((tf.clip_by_value(x, -1, 1) + 1) * 127.5), tf.uint8)


class Codec(NamedTuple):
    """Training, sampling, evaluation and export reach pixels only through a model's codec."""

    shape: tuple[int, int, int]
    """Of one x, which is what the network sees. `config.data.shape` is that of one picture."""
    encode: Callable[[tf.Tensor], tf.Tensor] = from_pixels
    decode: Callable[[tf.Tensor], tf.Tensor] = to_pixels
