"""The training losses, as functions of what the network made of a noised batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from ddpm.diffusion import bound
from ddpm.diffusion.conditions import Conditions
from ddpm.diffusion.process import at
from ddpm.diffusion.weighting import min_snr_weights

# The whole bound's weight in the hybrid loss (Nichol and Dhariwal 2021, eq. 16).
HYBRID_WEIGHT = 1e-3


class Prediction(NamedTuple):
    """One batch, noised as `x = alpha * x0 + sigma * eps`, and the network's answer. Images are float32 NHWC."""

    x0: tf.Tensor
    t: tf.Tensor
    eps: tf.Tensor
    alpha: tf.Tensor
    sigma: tf.Tensor
    x: tf.Tensor
    conditions: Conditions
    output: tf.Tensor
    """What the network gave, without the channels of a learned variance."""
    target: tf.Tensor
    """What it should have given, as `diffusion.prediction` says."""
    predicted_x0: tf.Tensor
    log_variance: tf.Tensor
    model: Any
    """The `DiffusionModel`, for its config, its schedule or a further call."""


Loss: TypeAlias = Callable[[Prediction], Mapping[str, tf.Tensor]]
"""Gives named terms, each with a value for every example. Their sum is minimised."""


def denoising_loss(p: Prediction) -> dict[str, tf.Tensor]:
    """What `diffusion.loss` names: the squared error of eq. 14, the bound's term in bits per dimension, or both."""
    config, schedule = p.model.config, p.model.schedule
    if config.diffusion.loss == "kl":
        return {"bound": bound.step_term(schedule, p.x0, p.x, p.t, p.predicted_x0, p.log_variance)}
    weights = at(min_snr_weights(schedule, p.model.parameterisation, config.train.min_snr), p.t)
    terms = {"mse": tf.reduce_mean(weights * tf.square(p.output - p.target), axis=[1, 2, 3])}
    if config.diffusion.loss == "hybrid":
        term = bound.step_term(schedule, p.x0, p.x, p.t, tf.stop_gradient(p.predicted_x0), p.log_variance)
        terms["bound"] = HYBRID_WEIGHT * schedule.timesteps * term
    return terms
