"""Dense, convolution and normalisation layers with the paper's initialisation.

A layer makes its weights when constructed and gives them their full stored names, so a model is never
unbuilt and a checkpoint does not depend on how the Python objects nest.
"""

import zlib

import keras
import tensorflow as tf

from ddpm.networks.kernels import upsampling, winograd
from ddpm.networks.kernels.group_norm import group_norm

# The variance scale of a branch's last layer, so that the branch starts by adding nothing.
NEAR_ZERO = 1e-10


class Layer(keras.layers.Layer):
    """A layer that is complete once constructed. It keeps float32 weights and computes in its input's type."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self.built = True


class _Affine(Layer):
    window: tuple[int, ...]

    def __init__(self, name: str, inputs: int, outputs: int, seed: int, scale: float = 1.0) -> None:
        super().__init__(name)
        own_seed = zlib.crc32(f"{seed} {name}".encode()) >> 1
        initializer = keras.initializers.VarianceScaling(scale, "fan_avg", "uniform", seed=own_seed)
        self.kernel = self.add_weight((*self.window, inputs, outputs), initializer, name=f"{name}.kernel")
        self.bias = self.add_weight((outputs,), "zeros", name=f"{name}.bias")

    def _kernel_like(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self.kernel), x.dtype)

    def _add_bias(self, y: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(y, tf.cast(tf.convert_to_tensor(self.bias), y.dtype))


class Dense(_Affine):
    """Acts on the last axis, so on an image it is a 1x1 convolution."""

    window = ()

    def call(self, x: tf.Tensor) -> tf.Tensor:
        inputs, outputs = self.kernel.shape
        y = self._add_bias(tf.matmul(tf.reshape(x, [-1, inputs]), self._kernel_like(x)))
        return tf.reshape(y, [-1, *x.shape[1:-1], outputs])


class Conv(_Affine):
    window = (3, 3)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._add_bias(self.convolve(x))

    def convolve(self, x: tf.Tensor) -> tf.Tensor:
        return winograd.fastest_convolution(x, self.kernel)


class Downsample(_Affine):
    window = (3, 3)

    def __init__(self, name: str, channels: int, seed: int, symmetric: bool) -> None:
        super().__init__(name, channels, channels, seed)
        self.symmetric = symmetric

    def call(self, x: tf.Tensor) -> tf.Tensor:
        padding = [[0, 0], [1, 1], [1, 1], [0, 0]] if self.symmetric else "SAME"
        return self._add_bias(tf.nn.conv2d(x, self._kernel_like(x), 2, padding))


class Upsample(_Affine):
    """Nearest-neighbour doubling, then a 3x3 convolution."""

    window = (3, 3)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._add_bias(self.convolve(x))

    def convolve(self, x: tf.Tensor) -> tf.Tensor:
        return upsampling.double_and_convolve(x, upsampling.summed_kernel(self.kernel))


class GroupNorm(Layer):
    """Group normalisation of `x + shift`, followed by SiLU unless that is turned off."""

    def __init__(self, name: str, channels: int, groups: int, epsilon: float, silu: bool = True) -> None:
        super().__init__(name)
        self.groups, self.epsilon, self.silu = groups, epsilon, silu
        self.scale = self.add_weight((channels,), "ones", name=f"{name}.scale")
        self.bias = self.add_weight((channels,), "zeros", name=f"{name}.bias")

    def call(self, x: tf.Tensor, shift: tf.Tensor | None = None) -> tf.Tensor:
        shift = tf.zeros([tf.shape(x)[0], x.shape[-1]]) if shift is None else shift
        return group_norm(x, shift, self.scale, self.bias, self.groups, self.epsilon, self.silu)


def silu(x: tf.Tensor) -> tf.Tensor:
    """`tf.nn.silu` has a custom gradient, which keeps its graph from being freed."""
    return x * tf.sigmoid(x)
