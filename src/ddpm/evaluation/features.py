"""What a feature network provides."""

import abc
from collections.abc import Callable

import numpy as np
import tensorflow as tf


class FeatureNetwork(abc.ABC):
    name: str
    digest: str
    """Of its weights."""
    width: int
    classes: int = 0

    @abc.abstractmethod
    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        """From uint8 NHWC to [B, width + classes]: the features, then the logits."""


def resized_rgb(images: tf.Tensor, resampling: Callable[[int], np.ndarray]) -> tf.Tensor:
    """Resize by two matrix products, which every device compiles. `resampling(n)` is [new side, n]."""
    _, height, width, channels = images.shape
    pixels = tf.einsum("yh,bhwc->bywc", resampling(height), tf.cast(images, tf.float32))
    pixels = tf.einsum("xw,bywc->byxc", resampling(width), pixels)
    return tf.tile(pixels, [1, 1, 1, 3 // channels])
