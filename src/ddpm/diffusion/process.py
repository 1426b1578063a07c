"""The forward process and its posterior, on batches of images."""

import numpy as np
import tensorflow as tf

from ddpm.diffusion.schedule import Schedule


def at(table: np.ndarray, t: tf.Tensor) -> tf.Tensor:
    """A float64 table's entries for a batch of timesteps, as float32 that broadcasts over NHWC."""
    return tf.reshape(tf.gather(table.astype(np.float32), t), [-1, 1, 1, 1])


def add_noise(schedule: Schedule, x0: tf.Tensor, t: tf.Tensor, eps: tf.Tensor) -> tf.Tensor:
    """A draw from q(x_t | x0) (eq. 4)."""
    return at(schedule.alpha, t) * x0 + at(schedule.sigma, t) * eps


def posterior_mean(schedule: Schedule, x0: tf.Tensor, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    """The mean of q(x_{t-1} | x_t, x0) (eq. 7)."""
    return at(schedule.posterior_x0, t) * x0 + at(schedule.posterior_x, t) * x
