"""Running a feature network over generated and real images, and caching the real ones' features."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ddpm.data.codec import Codec
from ddpm.data.image_set import ImageSet
from ddpm.errors import UserError
from ddpm.evaluation import scores, statistics
from ddpm.evaluation.dinov2 import Dinov2
from ddpm.evaluation.features import FeatureNetwork
from ddpm.evaluation.inception import Inception
from ddpm.evaluation.mapping import map_images
from ddpm.io import cache, files
from ddpm.io.resumable import Workspace
from ddpm.io.rows import Rows, StoredRows
from ddpm.system import distribute

FEATURE_BATCH = {"CPU": 8, "GPU": 128, "TPU": 64}


def load_network(name: str, strategy: distribute.Strategy) -> FeatureNetwork:
    """ "inception", "dinov2", or the path of the Inception graph."""
    if name == "dinov2":
        with strategy.scope():
            return Dinov2()
    if name != "inception" and not files.exists(files.normalise(name)):
        raise UserError(f"Unknown feature network '{name}'. Give inception, dinov2, or the Inception graph's file.")
    return Inception(None if name == "inception" else files.normalise(name))


class Embedded(NamedTuple):
    rows: StoredRows
    features: scores.Vectors
    logits: scores.Vectors


class Embedder:
    def __init__(
        self, network: FeatureNetwork, strategy: distribute.Strategy, codec: Codec, batch_size: int | None = None
    ) -> None:
        """The network sees images as the `codec` shows them."""
        self.network, self.strategy, self.codec = network, strategy, codec
        usual = FEATURE_BATCH[distribute.device_kind(strategy)]
        self.batch_size = min(batch_size or usual, usual)
        self.step = distribute.on_replicas(strategy, lambda images: network(codec.view(images)))

    def embed(self, space: Workspace, name: str, images: Rows, identity: Any, keep: bool = False) -> Embedded:
        """`identity` stands for the images' pixels."""
        count = images.count

        def embed_batch(batch: Any, _: Any) -> np.ndarray:
            return distribute.gather(self.strategy, self.step(batch))

        most, width = self.batch_size, self.network.width
        compute = functools.partial(map_images, self.strategy, f"Features of {name}", embed_batch, images, count, most)
        key = [self.network.digest, identity, self.codec.values, distribute.best_products(self.strategy)]
        shape = count, width + self.network.classes
        rows = space.rows("features", key, shape, np.float32, compute, keep)
        features = scores.Vectors(lambda indices: rows.read(indices)[:, :width], np.arange(count))
        return Embedded(rows, features, scores.Vectors(lambda indices: rows.read(indices)[:, width:], np.arange(count)))

    def reference_statistics(self, space: Workspace, reference: ImageSet | str) -> statistics.Statistics:
        """The statistics of a set of images, which are cached, or those in a file."""
        if isinstance(reference, str):
            return statistics.read(reference, self.network.name, self.network.width)
        real = self.embed_reference(space, reference)

        def measure(path: str) -> None:
            statistics.write(path, statistics.accumulate(real.features.blocks()), self.network.name)

        with cache.intact(real.rows.path.with_suffix(".npz"), measure) as path:
            return statistics.read(path, self.network.name, self.network.width)

    def embed_reference(self, space: Workspace, images: ImageSet) -> Embedded:
        return self.embed(space, "real images, cached for next time", images, images.digest, keep=True)
