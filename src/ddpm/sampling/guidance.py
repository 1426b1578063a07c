"""What decides a sample beside its noise: a class, and pixels that are known. Each wraps the denoiser."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ddpm.data.labels import NO_LABEL, Labels, class_numbers
from ddpm.model import Denoised, DiffusionModel

Denoiser = Callable[[tf.Tensor, tf.Tensor], Denoised]


class Steering(NamedTuple):
    """Sample i takes entry i of each array, going round again where that is short."""

    labels: np.ndarray | None = None
    known: np.ndarray | None = None
    """Float32 NHWC images, NaN wherever the model is free to paint."""
    shared_rows: int | None = None
    """If set, all samples take sample 0's starting noise, and its noise in this many rows."""
    noise_numbers: np.ndarray | None = None
    """If set, these stand for the samples' own numbers in choosing their noise."""

    def inputs(self, examples: np.ndarray) -> dict[str, np.ndarray]:
        arrays = {"labels": self.labels, "known": self.known}
        return {name: array[examples % len(array)] for name, array in arrays.items() if array is not None}


def choose_labels(model: DiffusionModel, labels: Labels | None = None) -> np.ndarray | None:
    """Unless told otherwise, a model with classes draws each in turn."""
    classes = model.config.model.classes
    if labels is None:
        return np.arange(len(classes), dtype=np.int32) if classes else None
    return class_numbers(classes, labels)


def steered(model: DiffusionModel, inputs: Mapping[str, tf.Tensor], guidance: tf.Tensor | float | None) -> Denoiser:
    """`inputs` are a batch of `Steering.inputs`."""
    if guidance is None:
        denoise = functools.partial(model.__call__, labels=inputs.get("labels"))
    else:
        denoise = functools.partial(_guided, model, inputs["labels"], guidance)
    return functools.partial(_keeping, inputs["known"], denoise) if "known" in inputs else denoise


def _guided(model: DiffusionModel, labels: tf.Tensor, guidance: tf.Tensor, x: tf.Tensor, t: tf.Tensor) -> Denoised:
    """Ho and Salimans 2022, with guidance = 1 + w."""
    both = tf.concat([labels, tf.fill(tf.shape(labels), NO_LABEL)], 0)
    x0, log_variance = model(tf.concat([x, x], 0), tf.concat([t, t], 0), labels=both)
    labelled, unlabelled = tf.split(x0, 2)
    return Denoised(unlabelled + guidance * (labelled - unlabelled), tf.split(log_variance, 2)[0])


def _keeping(known: tf.Tensor, denoise: Denoiser, x: tf.Tensor, t: tf.Tensor) -> Denoised:
    """With their true values as the prediction, known pixels follow the forward process exactly."""
    x0, log_variance = denoise(x, t)
    return Denoised(tf.where(tf.math.is_nan(known), x0, known), log_variance)
