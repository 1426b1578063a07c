"""Wrappers around the denoiser: classifier-free guidance, and keeping the pixels that are known."""

import functools
from collections.abc import Callable

import tensorflow as tf

from ddpm.diffusion.conditions import Conditions, dropped
from ddpm.model import Denoised

Denoiser = Callable[[tf.Tensor, tf.Tensor], Denoised]


def guided(denoise: Callable[..., Denoised], conditions: Conditions, guidance: tf.Tensor | float | None) -> Denoiser:
    """Ho and Salimans 2022. The paper's w equals `guidance - 1`. With None, the network is called only once."""
    if guidance is None:
        return functools.partial(denoise, **conditions)
    blank = dropped(conditions, True)
    both = {name: tf.concat([values, blank[name]], 0) for name, values in conditions.items()}

    def call(x: tf.Tensor, t: tf.Tensor) -> Denoised:
        x0, log_variance = denoise(tf.concat([x, x], 0), tf.concat([t, t], 0), **both)
        conditional, unconditional = tf.split(x0, 2)
        return Denoised(unconditional + guidance * (conditional - unconditional), tf.split(log_variance, 2)[0])

    return call


def keeping(denoise: Denoiser, known: tf.Tensor) -> Denoiser:
    """Predicts the true value wherever `known` is not NaN, so that those pixels follow the forward process exactly."""

    def call(x: tf.Tensor, t: tf.Tensor) -> Denoised:
        x0, log_variance = denoise(x, t)
        return Denoised(tf.where(tf.math.is_nan(known), x0, known), log_variance)

    return call
