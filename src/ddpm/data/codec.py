"""Between the user's pixel values and the network's."""

import numpy as np
import tensorflow as tf

from ddpm.config import DataConfig
from ddpm.data.values import Values


def from_pixels(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(images, tf.float32) / 127.5 - 1


def to_pixels(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.round((tf.clip_by_value(x, -1, 1) + 1) * 127.5), tf.uint8)


class Codec:
    """For 8-bit pictures. Training, sampling, evaluation and export reach the user's values only through a codec."""

    def __init__(self, shape: tuple[int, int, int], values: Values) -> None:
        self.shape, self.values = shape, values
        """`shape` is that of one x, which is what the network sees. `config.data.shape` is that of one image."""

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        return from_pixels(images)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        return to_pixels(x)

    def view(self, images: tf.Tensor) -> tf.Tensor:
        """As uint8, with the network's whole range from black to white."""
        return images if self.values.are_pictures else to_pixels(self.encode(images))


class RangeCodec(Codec):
    """For any type. Values outside the range are clipped, as in a CT window."""

    def __init__(self, shape: tuple[int, int, int], values: Values) -> None:
        super().__init__(shape, values)
        low, high = np.reshape(values.range or (0, 255), (-1, 2)).T
        self._low, self._high, self._half = np.array([low, high, (high - low) / 2], np.float32)

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(tf.math.divide_no_nan(tf.cast(images, tf.float32) - self._low, self._half) - 1, -1, 1)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        values = tf.clip_by_value((x + 1) * self._half + self._low, self._low, self._high)
        return values if self.values.dtype == "float32" else tf.saturate_cast(tf.round(values), self.values.dtype)


class LabelCodec(Codec):
    """For masks and label maps. The labels lie evenly over the network's range, and a result takes the nearest."""

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        levels, values = np.array(self.values.levels, np.float32), tf.cast(images, tf.float32)
        places = tf.searchsorted((levels[1:] + levels[:-1]) / 2, tf.reshape(values, [-1]))
        return tf.reshape(tf.cast(places, tf.float32), tf.shape(values)) * (2 / (len(levels) - 1)) - 1

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        levels = np.array(self.values.levels, np.float32)
        places = tf.round((tf.clip_by_value(x, -1, 1) + 1) * ((len(levels) - 1) / 2))
        return tf.cast(tf.gather(levels, tf.cast(places, tf.int32)), self.values.dtype)


def codec_for(data: DataConfig) -> Codec:
    values = Values.of(data)
    return (Codec if values.are_pictures else LabelCodec if values.levels else RangeCodec)(data.shape, values)
