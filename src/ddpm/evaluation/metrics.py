"""Every metric: what it needs, how it is measured, and which way is better."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ddpm.config import EvaluateConfig
from ddpm.data.codec import Codec
from ddpm.data.image_set import ImageSet
from ddpm.diffusion.conditions import Conditions
from ddpm.evaluation import memorisation, scores, statistics
from ddpm.evaluation.embedding import Embedded, Embedder
from ddpm.evaluation.likelihood import Likelihood
from ddpm.evaluation.report import Report, rate_distortion_plot
from ddpm.io.resumable import Workspace
from ddpm.io.rows import Rows

FEWEST_FOR_FID = 10_000  # as Heusel et al. 2017 advise
MOST_FOR_REAL_IS = 50_000


class Needs(enum.Flag):
    SAMPLES = enum.auto()
    FEATURES = enum.auto()
    LOGITS = enum.auto()
    REFERENCE = enum.auto()
    """Real images, or their statistics."""
    REAL_IMAGES = enum.auto()
    PICTURES = enum.auto()
    """8-bit values, each standing for a bin of 1/256."""
    MODEL = enum.auto()
    """The model itself, on the validation images if there are any."""


@dataclasses.dataclass
class Evidence:
    """What one evaluation's metrics work from. A field is there only if one of them needs it."""

    space: Workspace
    report: Report
    settings: EvaluateConfig
    references: dict[str, ImageSet | str]
    """By the suffix that their results get."""
    codec: Codec
    embedder: Embedder = dataclasses.field(init=False)
    generated: Embedded = dataclasses.field(init=False)
    shown: np.ndarray = dataclasses.field(init=False)
    """The first few samples, as 8-bit pictures."""
    likelihood: Likelihood = dataclasses.field(init=False)
    held_out: tuple[ImageSet, Conditions] = dataclasses.field(init=False)

    def view(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self.codec.view(images))

    def real(self) -> Iterator[tuple[str, Embedded]]:
        sets = ((suffix, data) for suffix, data in self.references.items() if isinstance(data, ImageSet))
        return ((suffix, self.embedder.embed_reference(self.space, data)) for suffix, data in sets)

    def matched(self) -> Iterator[tuple[str, scores.Vectors]]:
        """No more real features than generated ones, for the scores that depend on the sizes of the sets."""
        return ((suffix, real.features.shuffled(self.generated.rows.count)) for suffix, real in self.real())

    @functools.cached_property
    def precision_recall(self) -> dict[str, tuple[float, float]]:
        return {suffix: scores.precision_recall(real, self.generated.features) for suffix, real in self.matched()}


Results = Iterator[tuple[str, Any]]


def _inception_score(e: Evidence) -> Results:
    yield from zip(
        ("is", "is_split_mean", "is_split_deviation"), scores.inception_score(e.generated.logits), strict=True
    )
    for suffix, real in e.real():
        yield f"is_real{suffix}", scores.inception_score(real.logits.shuffled(MOST_FOR_REAL_IS))[0]


def _fid(e: Evidence) -> Results:
    own = statistics.accumulate(e.generated.features.blocks())
    for suffix, reference in e.references.items():
        yield f"fid{suffix}", scores.frechet_distance(e.embedder.reference_statistics(e.space, reference), own)
    sizes = [e.generated.rows.count, *(data.count for data in e.references.values() if isinstance(data, ImageSet))]
    if min(sizes) < FEWEST_FOR_FID:
        e.report.notes.append(
            f"FID from {min(sizes):,} images is biased upward. Compare it only with FID from as many, or use KID."
        )


def _kid(e: Evidence) -> Results:
    for suffix, real in e.matched():
        yield from zip(
            (f"kid{suffix}", f"kid{suffix}_error"), scores.kernel_distance(real, e.generated.features), strict=True
        )


def _precision(e: Evidence) -> Results:
    return ((f"precision{suffix}", precision) for suffix, (precision, _) in e.precision_recall.items())


def _recall(e: Evidence) -> Results:
    return ((f"recall{suffix}", recall) for suffix, (_, recall) in e.precision_recall.items())


def _nearest(e: Evidence) -> Results:
    real = e.references[""]
    assert isinstance(real, Rows)
    e.report.pictures["memorisation"], distances = memorisation.nearest(e.shown, real, e.view)
    yield from {"nearest": float(distances.mean()), "nearest_min": float(distances.min())}.items()


def _loss(e: Evidence) -> Results:
    yield from e.likelihood.loss(e.space, *e.held_out, e.settings.seed).items()


def _bits_per_dim(e: Evidence) -> Results:
    results = e.likelihood.bits_per_dim(e.space, *e.held_out, e.settings.seed, e.settings.exact)
    e.report.pictures["rate_distortion"] = rate_distortion_plot(results["bpd_by_timestep"])
    yield from results.items()


class Metric(NamedTuple):
    measure: Callable[[Evidence], Results]
    needs: Needs
    best: Callable | None = min
    """Picks the better of some scores. None if the metric can't rank checkpoints."""
    depends_on: tuple[str, ...] = ()
    """Settings that put its results on another scale."""


_COMPARES = Needs.SAMPLES | Needs.FEATURES | Needs.REFERENCE
# The names are also listed in `config.schema.Metric`, so that a config can be checked without TensorFlow.
METRICS = {
    "is": Metric(_inception_score, Needs.SAMPLES | Needs.FEATURES | Needs.LOGITS, max),
    "fid": Metric(_fid, _COMPARES),
    "kid": Metric(_kid, _COMPARES | Needs.REAL_IMAGES),
    "precision": Metric(_precision, _COMPARES | Needs.REAL_IMAGES, max),
    "recall": Metric(_recall, _COMPARES | Needs.REAL_IMAGES, max),
    "nearest": Metric(_nearest, Needs.SAMPLES | Needs.REFERENCE | Needs.REAL_IMAGES, None),
    "loss": Metric(_loss, Needs.MODEL | Needs.REFERENCE | Needs.REAL_IMAGES, min, ("train.log_sigma", "train.min_snr")),
    "bpd": Metric(
        _bits_per_dim, Needs.MODEL | Needs.REFERENCE | Needs.REAL_IMAGES | Needs.PICTURES, min, ("evaluate.exact",)
    ),
}
