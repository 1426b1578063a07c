"""Trains a small diffusion transformer (Peebles and Xie 2023), made of stock Keras layers, to draw clothes.

bin/python examples/own_network.py [SETTING=VALUE ...]
"""

import sys

import ddpm

ddpm.strategy()  # before Keras is imported, so that ddpm can set TensorFlow up

import keras
import numpy as np
from keras import layers, ops


class Block(layers.Layer):
    """Attention and a small network, each shifted, scaled and gated by the timestep."""

    def __init__(self, width, heads):
        super().__init__()
        self.norm = layers.LayerNormalization(center=False, scale=False)
        self.attention = layers.MultiHeadAttention(heads, width // heads)
        self.expand, self.contract = layers.Dense(3 * width, activation="relu"), layers.Dense(width)
        self.modulation = layers.Dense(6 * width, kernel_initializer="zeros")

    def call(self, tokens, time):
        shift1, scale1, gate1, shift2, scale2, gate2 = ops.split(self.modulation(time), 6, axis=-1)
        h = self.norm(tokens) * (1 + scale1) + shift1
        tokens += gate1 * self.attention(h, h)
        h = self.norm(tokens) * (1 + scale2) + shift2
        return tokens + gate2 * self.contract(self.expand(h))


@keras.saving.register_keras_serializable("examples")
class Transformer(keras.Model):
    outer_layers = ("embed", "unembed")  # Muon leaves these to Adam

    def __init__(self, shape, out_channels, patch=4, width=64, depth=3, heads=2):
        """ddpm passes `shape` and `out_channels` because they are named here. The rest is `model.arguments`."""
        super().__init__()
        self.patch, self.grid = patch, (shape[0] // patch, shape[1] // patch)
        self.embed = layers.Conv2D(width, patch, strides=patch)
        self.positions = self.add_weight((*self.grid, width), keras.initializers.RandomNormal(stddev=0.5))
        self.embed_time = keras.Sequential([layers.Dense(width, activation="silu") for _ in range(2)])
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.unembed = layers.Conv2DTranspose(out_channels, patch, strides=patch, kernel_initializer="zeros")

    def call(self, x, t):
        angles = ops.cast(t, "float32")[:, None, None] * np.geomspace(0.3, 1e-3, 16, dtype="float32")
        time = self.embed_time(ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1))
        patches = self.embed(x) + self.positions
        tokens = ops.reshape(patches, (-1, self.grid[0] * self.grid[1], patches.shape[-1]))
        for block in self.blocks:
            tokens = block(tokens, time)
        return self.unembed(ops.reshape(tokens, (-1, *patches.shape[1:])))


if __name__ == "__main__":
    settings = ["train.steps=2400", "train.sample_every=0", "diffusion.prediction=xstart", *sys.argv[1:]]
    ddpm.train("quickstart", "runs/own_network", network=Transformer, overrides=settings)

    model = ddpm.load("runs/own_network")  # this finds the class in Keras's registry
    ddpm.save_samples(model, "runs/own_network/clothes.png", 64, overwrite=True)
    print("runs/own_network/clothes.png")
