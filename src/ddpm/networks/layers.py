"""Dense and convolution layers with the paper's initialisation.

A layer makes its weights when constructed and gives them their full stored names, so a model is never
unbuilt and a checkpoint does not depend on how the Python objects nest.
"""

import zlib

import keras
import numpy as np
import tensorflow as tf

from ddpm.networks import inference as derived
from ddpm.networks.kernels import winograd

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

    def call(self, x: tf.Tensor, add_bias: bool = True) -> tf.Tensor:
        kept = derived.active()
        if not winograd.pays_off(x, self.kernel, kernel_is_transformed=kept is not None):
            y = tf.nn.conv2d(x, self._kernel_like(x), 1, "SAME")
        elif kept is None:
            y = winograd.convolve(x, self._kernel_like(x))
        else:
            y = winograd.convolve_transformed(x, kept.get(self.name, lambda: winograd.transform_kernel(self.kernel)))
        return self._add_bias(y) if add_bias else y


class Downsample(_Affine):
    window = (3, 3)

    def __init__(self, name: str, channels: int, seed: int, symmetric: bool) -> None:
        super().__init__(name, channels, channels, seed)
        self.symmetric = symmetric

    def call(self, x: tf.Tensor) -> tf.Tensor:
        padding = [[0, 0], [1, 1], [1, 1], [0, 0]] if self.symmetric else "SAME"
        return self._add_bias(tf.nn.conv2d(x, self._kernel_like(x), 2, padding))


class Upsample(_Affine):
    """Nearest-neighbour doubling and a 3x3 convolution, done as one transposed 4x4 convolution.

    Taps that fall on copies of one pixel are summed first, which leaves 4/9 of the work. It also avoids the
    resize operation, whose gradient XLA can't compile.
    """

    window = (3, 3)
    _SUMMED_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = x.shape
        kept = derived.active()
        kernel = self._summed_kernel() if kept is None else kept.get(self.name, self._summed_kernel)
        shape = [tf.shape(x)[0], 2 * height, 2 * width, channels]
        return self._add_bias(tf.nn.conv2d_transpose(x, tf.cast(kernel, x.dtype), shape, 2, "SAME"))

    def _summed_kernel(self) -> tf.Tensor:
        kernel = tf.matmul(np.kron(self._SUMMED_TAPS, self._SUMMED_TAPS), tf.reshape(self.kernel, [9, -1]))
        return tf.transpose(tf.reshape(kernel, [4, 4, *self.kernel.shape[2:]]), [0, 1, 3, 2])
