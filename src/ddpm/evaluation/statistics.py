"""The mean and covariance of features, and pytorch-fid's file format for them."""

import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ddpm.data.source import damaged
from ddpm.errors import UserError, option
from ddpm.io import files


class Statistics(NamedTuple):
    mu: np.ndarray
    sigma: np.ndarray


def accumulate(chunks: Iterable[np.ndarray]) -> Statistics:
    """In float64, one chunk at a time. Sums are taken about the first chunk's mean, so that nothing cancels."""
    count, origin, total, products = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for chunk in chunks:
        origin = origin if count else chunk.mean(axis=0, dtype=np.float64)
        centred = chunk - origin
        count, total, products = count + len(chunk), total + centred.sum(axis=0), products + centred.T @ centred
    mean = total / count
    return Statistics(origin + mean, (products - count * np.outer(mean, mean)) / (count - 1))


def is_statistics_file(path: str) -> bool:
    if not path.lower().endswith(".npz") or not files.exists(path) or files.is_folder(path):
        return False
    try:
        with files.opened(path) as file, zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
    except zipfile.BadZipFile as error:
        raise damaged(path, error) from None
    return {"mu.npy", "sigma.npy"} <= names


def write(path: str, statistics: Statistics, network: str) -> None:
    with files.writing(path) as file:
        np.savez(file, mu=statistics.mu, sigma=statistics.sigma, features=network)


def read(path: str, network: str, width: int) -> Statistics:
    """Other programs' files don't name their network, so only their width can be checked."""
    with files.opened(path) as file, np.load(file) as stored:
        statistics = Statistics(stored["mu"].astype(np.float64), stored["sigma"].astype(np.float64))
        made_with = str(stored["features"]) if "features" in stored else network
    if made_with != network or (statistics.mu.shape, statistics.sigma.shape) != ((width,), (width, width)):
        theirs = made_with if made_with != network else f"{statistics.mu.size}-wide"
        raise UserError(
            f"'{path}' holds statistics of {theirs} features, not of {network}'s {width}. Change {option.features}."
        )
    return statistics
