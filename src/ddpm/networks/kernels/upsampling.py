"""Nearest-neighbour doubling and a 3x3 convolution, done as one transposed 4x4 convolution.

Taps that fall on copies of one pixel are summed first, which leaves 4/9 of the work. It also avoids the resize
operation, whose gradient XLA can't compile.
"""

import numpy as np
import tensorflow as tf

_SUMMED_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)


def summed_kernel(kernel: tf.Tensor) -> tf.Tensor:
    summed = tf.matmul(np.kron(_SUMMED_TAPS, _SUMMED_TAPS), tf.reshape(kernel, [9, -1]))
    return tf.transpose(tf.reshape(summed, [4, 4, *kernel.shape[2:]]), [0, 1, 3, 2])


def double_and_convolve(x: tf.Tensor, summed: tf.Tensor) -> tf.Tensor:
    _, height, width, channels = x.shape
    shape = [tf.shape(x)[0], 2 * height, 2 * width, channels]
    return tf.nn.conv2d_transpose(x, tf.cast(summed, x.dtype), shape, 2, "SAME")
