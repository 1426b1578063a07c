"""DINOv2 (Oquab et al. 2023) as a feature network, as Stein et al. 2023 use it: the class token of a 224 px image."""

import hashlib
import os

import numpy as np
import tensorflow as tf
from PIL import Image

from ddpm.errors import option
from ddpm.evaluation.features import FeatureNetwork, resized_rgb
from ddpm.formats import torch_files
from ddpm.io import hub

REPOSITORY, WEIGHTS = "facebook/dinov2-small", "model.safetensors"
SIDE, PATCH, HEAD_CHANNELS, LAYERS = 224, 14, 64, 12
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Dinov2(FeatureNetwork):
    """Make it in the strategy's scope."""

    name = "dinov2"

    def __init__(self) -> None:
        folder = hub.download(REPOSITORY, [WEIGHTS], f"Check the network; {option.metrics} bpd,loss,nearest need none")
        arrays = torch_files.read(os.path.join(folder, WEIGHTS))
        self.digest = hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).hexdigest()
        self.width = arrays["layernorm.bias"].size
        patches = "embeddings.patch_embeddings.projection.weight"
        arrays[patches] = arrays[patches].transpose(0, 2, 3, 1).reshape(self.width, -1)
        arrays["embeddings.position_embeddings"] = _resized_positions(arrays["embeddings.position_embeddings"][0])
        self._weights = {name: tf.Variable(array, trainable=False) for name, array in arrays.items()}

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        pixels = tf.clip_by_value(resized_rgb(images, _bicubic), 0, 255) / 255
        return self.encode((pixels - IMAGENET_MEAN) / IMAGENET_STD)

    def encode(self, pixels: tf.Tensor) -> tf.Tensor:
        batch = pixels.shape[0]
        patches = tf.reshape(tf.nn.space_to_depth(pixels, PATCH), [batch, -1, PATCH * PATCH * 3])
        class_token = tf.tile(self._weights["embeddings.cls_token"], [batch, 1, 1])
        x = tf.concat([class_token, self._dense("embeddings.patch_embeddings.projection", patches)], axis=1)
        x += self._weights["embeddings.position_embeddings"]
        for index in range(LAYERS):
            x = self._layer(f"encoder.layer.{index}", x, outputs=1 if index == LAYERS - 1 else x.shape[1])
        return self._norm("layernorm", x[:, 0])

    def _layer(self, name: str, x: tf.Tensor, outputs: int) -> tf.Tensor:
        """Only the first `outputs` tokens are computed."""
        h = self._norm(f"{name}.norm1", x)

        def heads(part: str, tokens: tf.Tensor) -> tf.Tensor:
            projected = self._dense(f"{name}.attention.attention.{part}", tokens)
            return tf.transpose(tf.reshape(projected, [*tokens.shape[:2], -1, HEAD_CHANNELS]), [0, 2, 1, 3])

        scores = tf.matmul(heads("query", h[:, :outputs]) * HEAD_CHANNELS**-0.5, heads("key", h), transpose_b=True)
        attended = tf.transpose(tf.matmul(tf.nn.softmax(scores), heads("value", h)), [0, 2, 1, 3])
        h = self._dense(f"{name}.attention.output.dense", tf.reshape(attended, [-1, outputs, self.width]))
        x = x[:, :outputs] + h * self._weights[f"{name}.layer_scale1.lambda1"]
        h = tf.nn.gelu(self._dense(f"{name}.mlp.fc1", self._norm(f"{name}.norm2", x)))
        return x + self._dense(f"{name}.mlp.fc2", h) * self._weights[f"{name}.layer_scale2.lambda1"]

    def _dense(self, name: str, x: tf.Tensor) -> tf.Tensor:
        y = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), self._weights[f"{name}.weight"], transpose_b=True)
        return tf.reshape(tf.nn.bias_add(y, self._weights[f"{name}.bias"]), [*x.shape[:-1], -1])

    def _norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-6) * self._weights[f"{name}.weight"] + self._weights[
            f"{name}.bias"
        ]


def _bicubic(side: int) -> np.ndarray:
    """Pillow's antialiased filter, read off by resizing an identity matrix."""
    return np.asarray(Image.fromarray(np.eye(side, dtype=np.float32)).resize((side, SIDE), Image.Resampling.BICUBIC))


def _resized_positions(positions: np.ndarray) -> np.ndarray:
    """The patches' embeddings, trained on a finer grid, by PyTorch's bicubic (Keys' kernel with a = -0.75)."""
    old, new = round((len(positions) - 1) ** 0.5), SIDE // PATCH
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix = np.einsum("nk,nko->no", weights, np.eye(old)[np.clip(taps, 0, old - 1)])
    return np.concatenate([positions[:1], np.kron(matrix, matrix) @ positions[1:]]).astype(np.float32)
