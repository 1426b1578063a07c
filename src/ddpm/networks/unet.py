"""The network of Ho et al. 2020, appendix B."""

import math

import keras
import numpy as np
import tensorflow as tf

from ddpm.config import Config, ModelConfig
from ddpm.networks import keras_models
from ddpm.networks.blocks import CLASS_VECTORS, EMBEDDING_BIAS, Block, TimeEmbedding
from ddpm.networks.layers import NEAR_ZERO, Conv, Downsample, GroupNorm, Upsample
from ddpm.system.memory import FLOAT_BYTES, Footprint


class UNet(keras.Model):
    """Maps float32 NHWC images of any size and timesteps [B] to `out_channels` values a pixel."""

    names_its_weights = True
    outer_layers = ("conv_in", "conv_out")

    def __init__(self, config: ModelConfig, in_channels: int, out_channels: int, seed: int = 0) -> None:
        super().__init__(name="unet", dtype="float32")
        self.block_size, self.precision = config.block_size, config.precision
        widths = config.level_widths
        folded = config.block_size**2

        def block(name: str, inputs: int, level: int) -> Block:
            return Block(name, inputs, widths[level], level in config.attention_levels, config, seed)

        self.embed_time = TimeEmbedding("time", config, seed)
        self.conv_in = Conv("conv_in", in_channels * folded, config.width, seed)

        skips = [config.width]
        self.down: list[Block | Downsample] = []
        for level, width in enumerate(widths):
            for index in range(config.blocks):
                self.down.append(block(f"down.{level}.{index}", skips[-1], level))
                skips.append(width)
            if level < len(widths) - 1:
                symmetric = config.downsample_padding == "symmetric"
                self.down.append(Downsample(f"down.{level}.resample", width, seed, symmetric))
                skips.append(width)

        channels = widths[-1]
        self.middle = [Block(f"middle.{index}", channels, channels, index == 0, config, seed) for index in range(2)]

        self.up: list[Block | Upsample] = []
        for level in reversed(range(len(widths))):
            for index in range(config.blocks + 1):
                self.up.append(block(f"up.{level}.{index}", channels + skips.pop(), level))
                channels = widths[level]
            if level > 0:
                self.up.append(Upsample(f"up.{level}.resample", channels, channels, seed))

        self.norm_out = GroupNorm("norm_out", channels, config.norm_groups, config.norm_epsilon)
        self.conv_out = Conv("conv_out", channels, out_channels * folded, seed, NEAR_ZERO)
        self.built = True

    def __call__(
        self, x: tf.Tensor, t: tf.Tensor, dropout_key: tf.Tensor | None = None, labels: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Dropout is on only when given a `randomness.key`. `labels` are class numbers [B], or -1 for none."""
        labels = None if labels is None else tf.convert_to_tensor(labels)
        return super().__call__(tf.cast(x, tf.float32), tf.convert_to_tensor(t), dropout_key=dropout_key, labels=labels)

    def call(
        self, x: tf.Tensor, t: tf.Tensor, dropout_key: tf.Tensor | None = None, labels: tf.Tensor | None = None
    ) -> tf.Tensor:
        embedding = self.embed_time(t, labels=labels)
        h = self.conv_in(tf.nn.space_to_depth(x, self.block_size) if self.block_size > 1 else x)
        # The first and last layers stay float32: at low noise, the signal lies in a pixel's last bits.
        h = tf.cast(h, self.precision)
        skips = [h]
        for layer in self.down:
            h = layer(h, embedding, dropout_key=dropout_key) if isinstance(layer, Block) else layer(h)
            skips.append(h)
        for layer in self.middle:
            h = layer(h, embedding, dropout_key=dropout_key)
        for layer in self.up:
            if isinstance(layer, Block):
                h = layer(tf.concat([h, skips.pop()], axis=-1), embedding, dropout_key=dropout_key)
            else:
                h = _cropped_like(layer(h), skips[-1])
        h = self.conv_out(self.norm_out(tf.cast(h, tf.float32)))
        return tf.nn.depth_to_space(h, self.block_size) if self.block_size > 1 else h

    def named_weights(self) -> dict[str, tf.Variable]:
        """Every weight under the name that checkpoints store."""
        return keras_models.named_weights(self)

    def with_other_classes(
        self, weights: dict[str, np.ndarray], places: np.ndarray, knows_no_label: bool
    ) -> dict[str, np.ndarray]:
        """Adapts another UNet's weights, in which this one's classes have the numbers `places`, or -1 if new."""
        if CLASS_VECTORS not in weights:
            return weights
        weights = dict(weights)
        vectors = weights.pop(CLASS_VECTORS).copy()
        if not knows_no_label:
            vectors[0] = vectors[1:].mean(axis=0)
        if self.embed_time.labels is None:
            return weights | {EMBEDDING_BIAS: weights[EMBEDDING_BIAS] + vectors[0]}  # the two are always added together
        return weights | {CLASS_VECTORS: vectors[np.append(-1, places) + 1]}


def make(config: Config, shape: tuple[int, int, int], out_channels: int) -> UNet:
    return UNet(config.model, shape[-1], out_channels, config.seed)


def footprint(config: Config) -> Footprint:
    model, widths = config.model, config.model.level_widths
    # Each block has two square 3x3 kernels on the way up and in the middle, and at least one on the way down.
    weights = 9 * (sum((3 * model.blocks + 2) * width**2 for width in widths) + 4 * widths[-1] ** 2)
    pixels = [math.prod(config.data.image_size) // model.block_size**2 // 4**level for level in range(len(widths))]
    values = sum(count * width for count, width in zip(pixels, widths, strict=True))
    attention = max(pixels[level] for level in (*model.attention_levels, -1)) ** 2
    # In training a block keeps its input and, unless it is recomputed, that of each convolution and normalisation.
    kept = (2 * model.blocks + 1) * (1 if model.recompute else 4)
    size = FLOAT_BYTES if model.precision == "float32" else FLOAT_BYTES // 2
    training, inference = max(kept * values, 2 * attention), max((model.blocks + 1) * values, attention)
    return Footprint(weights, size * training, size * inference, model.width)


def _cropped_like(x: tf.Tensor, skip: tf.Tensor) -> tf.Tensor:
    """An odd side was rounded up on the way down (7 -> 4), so it comes back one too long."""
    height, width = skip.shape[1:3]
    return x if x.shape[1:3] == (height, width) else x[:, :height, :width]
