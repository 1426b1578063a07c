"""Group normalisation, with the shift before it and the SiLU after it, in few passes over the image.

Statistics are taken per channel and pooled into groups afterwards, so all that touches the full tensor is one
multiply-add. The gradient is written out for the same reason.
"""

from collections.abc import Callable

import tensorflow as tf

from ddpm.system.private_tensorflow import with_own_gradient


def group_norm(
    x: tf.Tensor, shift: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, groups: int, epsilon: float, silu: bool
) -> tf.Tensor:
    """Normalises `x + shift` in float32, where `shift` is [batch, channels]."""

    @with_own_gradient
    def normalise(x: tf.Tensor, shift: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        mean = tf.reduce_mean(x, axis=[1, 2])
        variance = tf.reduce_mean(tf.math.squared_difference(x, _over_pixels(mean)), axis=[1, 2])
        offset = shift - _group_mean(mean + shift, groups)
        precision = tf.math.rsqrt(_group_mean(variance + tf.square(mean + offset), groups) + epsilon)

        def normalised() -> tf.Tensor:
            return x * _over_pixels(scale * precision) + _over_pixels(bias + scale * precision * offset)

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if silu:
                y = normalised()
                sigmoid = tf.sigmoid(y)
                dy *= sigmoid + tf.raw_ops.SigmoidGrad(y=sigmoid, dy=y)
            gain, pixels = scale * precision, x.shape[1] * x.shape[2]
            dbias = tf.reduce_sum(dy, axis=[1, 2])
            dscale = (tf.reduce_sum(dy * x, axis=[1, 2]) + offset * dbias) * precision
            # What flows back through the group's variance and mean is linear in x.
            slope = -tf.square(precision) * _group_mean(scale * dscale, groups) / pixels
            intercept = slope * offset - precision * _group_mean(scale * dbias, groups) / pixels
            dx = dy * _over_pixels(gain) + x * _over_pixels(slope) + _over_pixels(intercept)
            dshift = gain * dbias + pixels * (slope * mean + intercept)
            return dx, dshift, tf.reduce_sum(dscale, axis=0), tf.reduce_sum(dbias, axis=0)

        y = normalised()
        return y * tf.sigmoid(y) if silu else y, gradient

    return tf.cast(normalise(tf.cast(x, tf.float32), shift, scale, bias), x.dtype)


def _group_mean(per_channel: tf.Tensor, groups: int) -> tf.Tensor:
    """[batch, channels], each channel given the mean of its group."""
    channels = per_channel.shape[-1]
    means = tf.reduce_mean(tf.reshape(per_channel, [-1, groups, channels // groups]), axis=2, keepdims=True)
    return tf.reshape(tf.tile(means, [1, 1, channels // groups]), [-1, channels])


def _over_pixels(per_channel: tf.Tensor) -> tf.Tensor:
    return tf.reshape(per_channel, [-1, 1, 1, per_channel.shape[-1]])
