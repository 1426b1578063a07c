"""A copy of the UNet for sampling on a CPU, in which all that depends only on the weights is computed beforehand."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ddpm.networks.blocks import Attention
from ddpm.networks.kernels import upsampling, winograd
from ddpm.networks.layers import Conv, Dense, Layer, Upsample
from ddpm.networks.unet import UNet


class Derived:
    """A function of the weights. It takes no memory until a graph first reads it."""

    def __init__(self, compute: Callable[[], tf.Tensor]) -> None:
        self.compute, self.shape = compute, None
        self.variable = tf.Variable([], trainable=False, shape=tf.TensorShape(None))

    def read(self) -> tf.Tensor:
        if self.shape is None:
            with tf.init_scope():
                value = self.compute()
                self.variable.assign(value)
            self.shape = value.shape
        return tf.ensure_shape(self.variable, self.shape)


class Precomputed:
    """`network` shares the original's weights. Call `refresh` whenever those may have changed."""

    def __init__(self, original: keras.Model) -> None:
        self.derived: list[Derived] = []
        self.network = self._faster(original)

    def refresh(self) -> None:
        for derived in self.derived:
            if derived.shape is not None:
                derived.variable.assign(derived.compute())

    def _derive(self, compute: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
        self.derived.append(Derived(compute))
        return self.derived[-1].read

    def _faster(self, layer: Any) -> Any:
        """A shallow copy of one of our layers, with one step replaced and likewise for the layers in it."""
        if isinstance(layer, list):
            return list(map(self._faster, layer))
        if not isinstance(layer, Layer | UNet):
            return layer
        copy: Any = object.__new__(type(layer))
        parts = {name: self._faster(part) for name, part in vars(layer).items() if not name.startswith("_")}
        vars(copy).update(vars(layer) | parts | self._replacements(layer))
        return copy

    def _replacements(self, layer: keras.Layer) -> dict[str, Callable]:
        if isinstance(layer, Conv):
            transformed = self._derive(lambda: winograd.transform_kernel(layer.kernel))
            return {"convolve": lambda x: winograd.fastest_convolution(x, layer.kernel, transformed)}
        if isinstance(layer, Upsample):
            summed = self._derive(lambda: upsampling.summed_kernel(layer.kernel))
            return {"convolve": lambda x: upsampling.double_and_convolve(x, summed())}
        if isinstance(layer, Attention) and layer.heads == 1:
            return {"attend": self._merged_attention(layer)}
        return {}

    def _merged_attention(self, layer: Attention) -> Callable[[tf.Tensor], tf.Tensor]:
        """With one head, query and key are one matrix, as are value and projection, which halves the dense work.

        The key's bias shifts all of a query's scores alike, and the weights on the value's bias sum to one.
        """

        def with_bias(dense: Dense) -> tf.Tensor:
            return tf.concat([dense.kernel, dense.bias[None]], 0)

        def affine(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.nn.bias_add(tf.reshape(x, [-1, x.shape[-1]]) @ matrix[:-1], matrix[-1]), tf.shape(x))

        scale = layer.head_channels**-0.5
        to_query = self._derive(lambda: with_bias(layer.query) @ (tf.transpose(layer.key.kernel) * scale))
        to_output = self._derive(lambda: with_bias(layer.value) @ tf.convert_to_tensor(layer.project.kernel))

        def attend(h: tf.Tensor) -> tf.Tensor:
            if h.dtype != tf.float32:
                return layer.attend(h)
            tokens = tf.reshape(h, [-1, h.shape[1] * h.shape[2], h.shape[3]])
            weights = tf.nn.softmax(tf.matmul(affine(tokens, to_query()), tokens, transpose_b=True))
            return tf.reshape(affine(weights @ tokens, to_output()) + layer.project.bias, tf.shape(h))

        return attend
