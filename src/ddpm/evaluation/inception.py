"""The frozen Inception graph of 2015, on which published FID and IS figures rest."""

import hashlib
import http.client
import tarfile
import urllib.request
from typing import IO

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from ddpm.errors import UserError, first_line, option
from ddpm.evaluation.features import FeatureNetwork, resized_rgb
from ddpm.io import cache, files
from ddpm.system import progress

URL = "https://storage.googleapis.com/download.tensorflow.org/models/frozen_inception_v1_2015_12_05_v4.tar.gz"
GRAPH = "inceptionv1_for_inception_score_tpu.pb"
INPUT, OUTPUTS = "Mul:0", ["pool_3:0", "logits:0"]
SIDE = 299


class Inception(FeatureNetwork):
    name = "inception"

    def __init__(self, path: str | None = None) -> None:
        """`path` is the graph or its archive. Without one it is downloaded, once."""
        path = path or _cached_graph()
        try:
            with files.opened(path) as file:
                content = file.read() if path.endswith(".pb") else _unpack(file)
            graph = tf.compat.v1.GraphDef.FromString(content)
            imported = tf.compat.v1.wrap_function(
                lambda x: tf.graph_util.import_graph_def(graph, {INPUT: x}, OUTPUTS),
                [tf.TensorSpec([None, SIDE, SIDE, 3], tf.float32)],
            )
        except (DecodeError, tarfile.TarError, ValueError) as error:
            raise UserError(f"'{path}' is not the Inception graph ({first_line(error)}). Get it from {URL}.") from None
        self._network = imported.prune(imported.inputs, imported.outputs)
        self.digest = hashlib.sha256(content).hexdigest()
        self.width, self.classes = (output.shape[-1] for output in self._network(tf.zeros([1, SIDE, SIDE, 3])))

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        outputs = self._network((resized_rgb(images, _bilinear) - 128) / 128)
        sizes = self.width, self.classes
        return tf.concat([tf.reshape(y, [images.shape[0], n]) for y, n in zip(outputs, sizes, strict=True)], axis=1)


def _bilinear(side: int) -> np.ndarray:
    """TensorFlow 1's: no half-pixel centres and no antialiasing."""
    positions = np.minimum(np.arange(SIDE) * side / SIDE, side - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(side)), 0).astype(np.float32)


def _cached_graph() -> str:
    with cache.intact(cache.path_for("networks", URL).with_suffix(".pb"), _download) as path:
        return path


def _download(path: str) -> None:
    progress.say(f"Downloading {URL}")
    try:
        with urllib.request.urlopen(URL, timeout=20) as response:
            files.write(path, _unpack(response))
    except (OSError, EOFError, http.client.HTTPException, tarfile.TarError) as error:
        raise UserError(
            f"Can't download the Inception graph ({first_line(error)}). Fetch {URL} elsewhere and give the file "
            f"as {option.features}, or use {option.features} dinov2."
        ) from None


def _unpack(archive: IO[bytes]) -> bytes:
    with tarfile.open(fileobj=archive, mode="r|gz") as tar:
        for member in tar:
            if member.name.split("/")[-1] == GRAPH and (file := tar.extractfile(member)):
                return file.read()
    raise tarfile.TarError(f"it holds no {GRAPH}")
