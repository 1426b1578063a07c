"""Random changes to training images, which depend only on each example's keys."""

import tensorflow as tf

from ddpm.config import DataConfig
from ddpm.system import randomness


def augment(config: DataConfig, x0: tf.Tensor, keys: randomness.Keys) -> tf.Tensor:
    if config.flip:
        x0 = tf.where(randomness.uniform(keys(randomness.Purpose.FLIP), (1, 1, 1)) < 0.5, tf.reverse(x0, [2]), x0)
    return x0
