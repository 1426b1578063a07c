"""The UNet's building blocks."""

import functools

import numpy as np
import tensorflow as tf

from ddpm.config import ModelConfig
from ddpm.networks.layers import NEAR_ZERO, Conv, Dense, GroupNorm, Layer, silu
from ddpm.system import randomness

CLASS_VECTORS, EMBEDDING_BIAS = "labels.embedding", "time.dense2.bias"


class TimeEmbedding(Layer):
    """Passes sinusoids of t through two dense layers, adds the class's vector, and applies the blocks' SiLU once."""

    def __init__(self, name: str, config: ModelConfig, seed: int) -> None:
        super().__init__(name)
        half = config.width // 2
        self.frequencies = (10000.0 ** (-np.arange(half) / (half - config.frequency_shift))).astype(np.float32)
        self.odd_width = config.width % 2
        self.dense1 = Dense(f"{name}.dense1", config.width, 4 * config.width, seed)
        self.dense2 = Dense(f"{name}.dense2", 4 * config.width, 4 * config.width, seed)
        # Row 0 stands for no label. At zero, a model that is given classes starts as the one it came from.
        shape = (len(config.classes) + 1, 4 * config.width)
        self.labels = self.add_weight(shape, "zeros", name=CLASS_VECTORS) if config.conditional else None

    def call(self, t: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
        angles = tf.cast(t, tf.float32)[:, None] * self.frequencies
        waves = tf.pad(tf.concat([tf.sin(angles), tf.cos(angles)], axis=1), [[0, 0], [0, self.odd_width]])
        embedding = self.dense2(silu(self.dense1(waves)))
        if self.labels is not None:
            rows = tf.zeros_like(t, tf.int32) if labels is None else tf.cast(labels, tf.int32) + 1
            embedding += tf.one_hot(rows, self.labels.shape[0]) @ self.labels  # a gather's gradient would be sparse
        return silu(embedding)


class Attention(Layer):
    def __init__(self, name: str, channels: int, config: ModelConfig, seed: int) -> None:
        super().__init__(name)
        self.head_channels = config.head_channels or channels
        self.heads = channels // self.head_channels
        self.norm = GroupNorm(f"{name}.norm", channels, config.norm_groups, config.norm_epsilon, silu=False)
        self.query = Dense(f"{name}.query", channels, channels, seed)
        self.key = Dense(f"{name}.key", channels, channels, seed)
        self.value = Dense(f"{name}.value", channels, channels, seed)
        self.project = Dense(f"{name}.project", channels, channels, seed, NEAR_ZERO)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.attend(self.norm(x))

    def attend(self, h: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = h.shape
        by_head = [-1, height * width, self.heads, self.head_channels]
        query, key, value = (
            tf.transpose(tf.reshape(layer(h), by_head), [0, 2, 1, 3]) for layer in (self.query, self.key, self.value)
        )
        scores = tf.matmul(query * self.head_channels**-0.5, key, transpose_b=True)
        weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), h.dtype)
        attended = tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3])
        return self.project(tf.reshape(attended, [-1, height, width, channels]))


class Block(Layer):
    """A residual block, followed by self-attention where asked."""

    def __init__(self, name: str, inputs: int, outputs: int, attend: bool, config: ModelConfig, seed: int) -> None:
        super().__init__(name)
        self.dropout, self.recompute = config.dropout, config.recompute
        self.norm1 = GroupNorm(f"{name}.norm1", inputs, config.norm_groups, config.norm_epsilon)
        self.conv1 = Conv(f"{name}.conv1", inputs, outputs, seed)
        self.time = Dense(f"{name}.time", 4 * config.width, outputs, seed)
        self.norm2 = GroupNorm(f"{name}.norm2", outputs, config.norm_groups, config.norm_epsilon)
        self.conv2 = Conv(f"{name}.conv2", outputs, outputs, seed, NEAR_ZERO)
        self.shortcut = Dense(f"{name}.shortcut", inputs, outputs, seed) if inputs != outputs else None
        self.attention = Attention(f"{name}.attention", outputs, config, seed) if attend else None

    def call(self, x: tf.Tensor, embedding: tf.Tensor, dropout_key: tf.Tensor | None = None) -> tf.Tensor:
        forward = functools.partial(self._forward, dropout_key=dropout_key)
        in_training = dropout_key is not None
        return (tf.recompute_grad(forward) if self.recompute and in_training else forward)(x, embedding)

    def _forward(self, x: tf.Tensor, embedding: tf.Tensor, dropout_key: tf.Tensor | None) -> tf.Tensor:
        h = self.conv1.convolve(self.norm1(x))
        h = self.norm2(h, shift=self.time(embedding) + self.conv1.bias)  # both are added to h
        if dropout_key is not None and self.dropout:
            h = randomness.dropout(h, self.dropout, dropout_key, self.name)
        x = self.conv2(h) + (x if self.shortcut is None else self.shortcut(x))
        return x if self.attention is None else self.attention(x)
