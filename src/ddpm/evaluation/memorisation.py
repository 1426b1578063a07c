"""Samples beside the training images nearest to them."""

import numpy as np

from ddpm.data.writing import View, grid
from ddpm.evaluation.scores import squared_distances
from ddpm.io.rows import Rows

NEIGHBOURS = 4
ROWS_SHOWN = 16


def nearest(samples: np.ndarray, real: Rows, view: View = np.asarray) -> tuple[np.ndarray, np.ndarray]:
    """A picture with the likeliest copies on top, and each sample's RMS distance, in grey levels, to its nearest.

    Distance is between pixels, and a mirror image counts as the image, since training may have flipped it.
    """
    both_ways = np.stack([samples, samples[:, :, ::-1]]).reshape(2 * len(samples), -1).astype(np.float64)
    distances, indices, start = np.empty((len(samples), 0)), np.empty((len(samples), 0), int), 0
    for chunk in map(view, real.chunks()):
        new = squared_distances(both_ways, chunk.reshape(len(chunk), -1).astype(np.float64))
        distances = np.hstack([distances, np.minimum(*np.split(new, 2))])
        indices = np.hstack([indices, np.tile(start + np.arange(len(chunk)), (len(samples), 1))])
        best = np.argsort(distances, axis=1, kind="stable")[:, :NEIGHBOURS]
        distances, indices = np.take_along_axis(distances, best, 1), np.take_along_axis(indices, best, 1)
        start += len(chunk)
    shown = np.argsort(distances[:, 0], kind="stable")[:ROWS_SHOWN]
    cells = np.concatenate([[samples[row], *view(real.read(indices[row]))] for row in shown])
    return grid(cells, columns=1 + indices.shape[1]), np.sqrt(distances[:, 0] / samples[0].size)
