"""Random changes to training images, which depend only on each example's keys."""

import tensorflow as tf

from ddpm.config import DataConfig
from ddpm.system import randomness
from ddpm.system.randomness import Purpose


def augment(config: DataConfig, x0: tf.Tensor, keys: randomness.Keys) -> tf.Tensor:
    def heads(purpose: Purpose, shape: tuple[int, ...] = (1, 1, 1)) -> tf.Tensor:
        return randomness.uniform(keys(purpose), shape) < 0.5

    if config.flip:
        x0 = tf.where(heads(Purpose.FLIP), tf.reverse(x0, [2]), x0)
    if config.flip_vertical:
        x0 = tf.where(heads(Purpose.VERTICAL_FLIP), tf.reverse(x0, [1]), x0)
    if config.quarter_turns:
        half, quarter = tf.unstack(heads(Purpose.TURN, (2, 1, 1, 1)), axis=1)
        x0 = tf.where(half, tf.reverse(x0, [1, 2]), x0)
        x0 = tf.where(quarter, tf.reverse(tf.transpose(x0, [0, 2, 1, 3]), [1]), x0)
    return x0
