import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from support import normal

from ddpm.evaluation import scores, tfgan
from ddpm.evaluation.statistics import Statistics, accumulate


def vectors(array):
    return scores.Vectors(array.__getitem__, np.arange(len(array)))


@given(st.integers(2, 60), st.integers(1, 7), st.sampled_from([0, 1e6]))
def test_streamed_statistics_are_numpys(count, chunks, offset):
    features = normal(count, 3).astype(np.float64) + offset
    found = accumulate(np.array_split(features, min(chunks, count)))
    np.testing.assert_allclose(found.mu, features.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(found.sigma, np.cov(features.T), atol=1e-9)


def test_fid_is_scipys():
    a, b = (accumulate([normal(500, 20, seed=seed) @ normal(20, 20, seed=seed + 2) + seed]) for seed in (0, 1))
    root = scipy.linalg.sqrtm(a.sigma @ b.sigma).real
    expected = np.square(a.mu - b.mu).sum() + np.trace(a.sigma + b.sigma - 2 * root)
    assert scores.frechet_distance(a, b) == pytest.approx(expected, rel=1e-7)


def test_fid_of_gaussians_is_analytic():
    a, b = Statistics(np.zeros(8), np.eye(8)), Statistics(np.full(8, 0.5), 9 * np.eye(8))
    assert scores.frechet_distance(a, b) == pytest.approx(8 * (0.5**2 + (3 - 1) ** 2))
    drawn = accumulate([3 * normal(100_000, 8) + 0.5])
    assert scores.frechet_distance(a, drawn) == pytest.approx(34, rel=0.01)


def test_fid_from_fewer_images_than_features_is_right():
    a, b = normal(6, 50).astype(np.float64), normal(9, 50, seed=1).astype(np.float64)
    x, y = (a - a.mean(axis=0)) / 5**0.5, (b - b.mean(axis=0)) / 8**0.5
    expected = np.square(a.mean(axis=0) - b.mean(axis=0)).sum() + (x**2).sum() + (y**2).sum()
    expected -= 2 * np.linalg.norm(x @ y.T, "nuc")
    assert scores.frechet_distance(accumulate([a]), accumulate([b])) == pytest.approx(expected, rel=1e-6)


def test_inception_score():
    logits = 3 * normal(203, 10).astype(np.float64)
    p = scipy.special.softmax(logits, axis=1)
    expected = np.exp(scipy.special.rel_entr(p, p.mean(axis=0)).sum(axis=1).mean())
    assert scores.inception_score(vectors(logits))[0] == pytest.approx(expected)
    whole, split_mean, _ = scores.inception_score(vectors(50 * np.eye(4).repeat(1000, axis=0)))  # sorted by class
    assert (whole, split_mean) == (pytest.approx(4), pytest.approx(4, rel=0.01))


def test_kid_is_the_unbiased_mmd():
    a, b = normal(30, 5).astype(np.float64), normal(40, 5, seed=1) + np.float64(1)

    def kernel(x, y):
        values = (x @ y.T / 5 + 1) ** 3
        return values[~np.eye(len(x), dtype=bool)].mean() if x is y else values.mean()

    assert scores.kernel_distance(vectors(a), vectors(b)) == (
        pytest.approx(kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)),
        None,
    )


def test_kid_is_not_misled_by_sorted_or_few_real_images():
    two_classes = normal(3000, 5) + np.repeat([-2, 2], 1500)[:, None]
    mixed = normal(3000, 5, seed=1) + np.tile([-2, 2], 1500)[:, None]
    assert abs(scores.kernel_distance(vectors(two_classes), vectors(mixed))[0]) < 1
    assert np.isfinite(scores.kernel_distance(vectors(two_classes[:4]), vectors(mixed))[0])


def test_precision_and_recall(monkeypatch):
    monkeypatch.setattr(scores, "BLOCK", 64)
    real = normal(300, 2) + np.repeat([0, 30], 150)[:, None]
    one_mode = normal(200, 2, seed=1)
    radii = np.sort(scipy.spatial.distance.cdist(real, real), axis=1)[:, 3]
    precision = (scipy.spatial.distance.cdist(one_mode, real) <= radii).any(axis=1).mean()
    assert scores.precision_recall(vectors(real), vectors(one_mode)) == (precision, pytest.approx(0.5, abs=0.04))
    assert precision > 0.9


def test_the_adapter_leaves_no_stand_in_modules():
    assert tfgan.metrics().__name__.startswith("tensorflow_gan")
    assert "tensorflow_gan" not in sys.modules
