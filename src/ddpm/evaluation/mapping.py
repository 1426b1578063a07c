"""Running a function over every image of a set, across the replicas and in true float32."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ddpm.data.pipeline import evaluation_batches, own_errors
from ddpm.io.rows import Rows
from ddpm.system import distribute, progress
from ddpm.system.runtime import on_this_machine


def map_images(
    strategy: distribute.Strategy,
    description: str,
    function: Callable[[Any, Any], np.ndarray],
    images: Rows,
    count: int,
    most_per_replica: int,
    first: int,
) -> Iterator[np.ndarray]:
    """Rows for images `first` to `count`. `function` takes sharded images and numbers, and gathers its result."""
    size = distribute.even_batch_size(strategy, count, most_per_replica)
    with on_this_machine():
        batches = iter(evaluation_batches(images, size, first, count, distribute.host_share(strategy, size)))
    with progress.bar(description, count, "image", initial=first, leave=False) as bar, own_errors():
        for batch, numbers, real in batches:
            with distribute.full_float32():
                rows = function(*distribute.shard(strategy, (batch, numbers)))[real.numpy()]
            bar.update(len(rows))
            yield rows
