"""Scores from features, in float64 and in blocks, so that memory doesn't grow with the number of images."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from ddpm.evaluation import tfgan
from ddpm.evaluation.statistics import Statistics
from ddpm.system.runtime import quiet_logging

BLOCK = 1024
IS_SPLITS = 10
NEIGHBOURS = 3


class Vectors(NamedTuple):
    """Some rows of a table that may be on disk."""

    read: Callable[[np.ndarray], np.ndarray]
    indices: np.ndarray

    def blocks(self, count: int | None = None) -> Iterator[np.ndarray]:
        parts = np.array_split(self.indices, count or math.ceil(len(self.indices) / BLOCK))
        return (self.read(part).astype(np.float64) for part in parts)

    def shuffled(self, most: int | None = None) -> "Vectors":
        """Scores that work in blocks need this, as folders come sorted by class."""
        return Vectors(self.read, np.random.RandomState(0).permutation(self.indices)[:most])


def frechet_distance(a: Statistics, b: Statistics) -> float:
    """Heusel et al. 2017. The matrix root is by SVD, so a singular covariance gives a real, finite value."""
    with tf.device("/CPU:0"):
        shared = float(tfgan.metrics().trace_sqrt_product(tf.constant(a.sigma), tf.constant(b.sigma)))
    return max(0.0, float(np.square(a.mu - b.mu).sum() + np.trace(a.sigma) + np.trace(b.sigma) - 2 * shared))


def inception_score(logits: Vectors) -> tuple[float, float, float]:
    """Salimans et al. 2016: over all images, as in the DDPM paper; then the mean and deviation over ten splits."""
    scores, marginals, sizes = [], [], []
    for split in logits.shuffled().blocks(min(IS_SPLITS, len(logits.indices))):
        with tf.device("/CPU:0"):
            scores.append(float(tfgan.metrics().classifier_score_from_logits(split)))
        marginals.append(scipy.special.softmax(split, axis=1).mean(axis=0))
        sizes.append(len(split))
    # The whole set's log score is the splits' plus how far their class frequencies lie from the whole's.
    gaps = scipy.special.rel_entr(marginals, np.average(marginals, axis=0, weights=sizes)).sum(axis=1)
    whole = np.exp(np.average(np.log(scores) + gaps, weights=sizes))
    return float(whole), float(np.mean(scores)), float(np.std(scores))


def kernel_distance(real: Vectors, generated: Vectors) -> tuple[float, float | None]:
    """Bińkowski et al. 2018, with its standard error where there is more than one block."""
    sizes = len(real.indices), len(generated.indices)
    count = min(math.ceil(max(sizes) / BLOCK), min(sizes) // 2)
    estimate = tfgan.metrics().kernel_classifier_distance_and_std_from_activations
    with tf.device("/CPU:0"), quiet_logging():
        blocks = zip(real.shuffled().blocks(count), generated.shuffled().blocks(count), strict=True)
        values = [float(estimate(tf.constant(a), tf.constant(b), max(len(a), len(b)))[0]) for a, b in blocks]
    return mean_with_error(np.array(values))


def precision_recall(real: Vectors, generated: Vectors) -> tuple[float, float]:
    """Kynkäänniemi et al. 2019."""
    return _share_within(real, generated), _share_within(generated, real)


def _share_within(manifold: Vectors, points: Vectors) -> float:
    """The share of `points` that are nearer to some point of the manifold than its third-nearest neighbour is."""
    radii = []
    for block in manifold.blocks():
        nearest = np.empty((len(block), 0))
        for others in manifold.blocks():
            both = np.concatenate([nearest, squared_distances(block, others)], axis=1)
            nearest = np.partition(both, NEIGHBOURS, axis=1)[:, : NEIGHBOURS + 1]  # one of them is the point itself
        radii.append(nearest[:, NEIGHBOURS])
    covered = 0
    for block in points.blocks():
        balls = zip(manifold.blocks(), radii, strict=True)
        covered += np.any([(squared_distances(block, centres) <= r).any(axis=1) for centres, r in balls], axis=0).sum()
    return float(covered / len(points.indices))


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum(np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T, 0)


def mean_with_error(values: np.ndarray) -> tuple[float, float | None]:
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
