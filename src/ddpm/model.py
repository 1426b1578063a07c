"""`DiffusionModel`: a UNet, a schedule and a parameterisation. Only this knows what the network predicts."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ddpm.config import Config
from ddpm.diffusion import bound
from ddpm.diffusion.parameterisation import Parameterisation
from ddpm.diffusion.process import add_noise, at
from ddpm.diffusion.schedule import Schedule
from ddpm.diffusion.weighting import min_snr_weights, timestep_probabilities
from ddpm.errors import UserError
from ddpm.networks.unet import UNet

# The whole bound's weight in the hybrid loss (Nichol and Dhariwal 2021, eq. 16).
HYBRID_WEIGHT = 1e-3


class Denoised(NamedTuple):
    x0: tf.Tensor
    """The predicted image, unclipped."""
    log_variance: tf.Tensor
    """Of the step from t to t - 1; broadcasts over the image."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model's weights came from, for reports."""

    name: str | None = None
    weights: str | None = None
    step: int | None = None
    run: str | None = None
    """The folder of the run, if it is one of ours."""
    data_digest: str | None = None
    """Of the images that the run trained on, and then of their labels."""
    files: tuple[str, ...] = ()
    """What the model was read from."""


class DiffusionModel(keras.Model):
    """Make it inside `strategy.scope()`; it then runs on that strategy, which it keeps as `distribute_strategy`."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="diffusion", dtype="float32")
        self.config = config
        self.origin = Origin()
        self.schedule = Schedule(config.diffusion)
        self.parameterisation = Parameterisation(config.diffusion.prediction, self.schedule)
        self.timestep_probabilities = timestep_probabilities(self.schedule, config.train.log_sigma)
        self._loss_weights = min_snr_weights(self.schedule, self.parameterisation, config.train.min_snr)
        self.learns_variance = config.diffusion.learns_variance
        # The authors clip x0 on the way to the reverse step's mean, but not a mean that is predicted directly.
        self.clips_mean = config.diffusion.prediction != "xprev"
        channels = config.data.channels
        self.unet = UNet(config.model, channels, channels * (2 if self.learns_variance else 1), config.seed)
        self.built = True

    def call(self, x: tf.Tensor, t: tf.Tensor, labels: tf.Tensor | None = None) -> Denoised:
        return self._interpret(self.unet(x, t, labels=labels), x, t)

    def training_loss(
        self,
        x0: tf.Tensor,
        t: tf.Tensor,
        eps: tf.Tensor,
        labels: tf.Tensor | None = None,
        dropout_key: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Each example's loss: eq. 14, its term of the bound in bits per dimension, or the two together."""
        x = add_noise(self.schedule, x0, t, eps)
        output = self.unet(x, t, dropout_key, labels)
        if self.config.diffusion.loss == "kl":
            return bound.step_term(self.schedule, x0, x, t, *self._interpret(output, x, t))
        mean = output[..., : x.shape[-1]] if self.learns_variance else output
        error = mean - self.parameterisation.target(x0, eps, t)
        loss = tf.reduce_mean(at(self._loss_weights, t) * tf.square(error), axis=[1, 2, 3])
        if self.config.diffusion.loss == "hybrid":
            predicted, log_variance = self._interpret(output, x, t)
            term = bound.step_term(self.schedule, x0, x, t, tf.stop_gradient(predicted), log_variance)
            loss += HYBRID_WEIGHT * self.schedule.timesteps * term
        return loss

    def bound_term(
        self, x0: tf.Tensor, t: tf.Tensor, eps: tf.Tensor, labels: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's term of the bound as the paper evaluates it, and the mean squared error of its x0."""
        x = add_noise(self.schedule, x0, t, eps)
        predicted, log_variance = self(x, t, labels=labels)
        clipped = tf.clip_by_value(predicted, -1.0, 1.0)
        term = bound.step_term(self.schedule, x0, x, t, clipped if self.clips_mean else predicted, log_variance)
        return term, tf.reduce_mean(tf.square(clipped - x0), axis=[1, 2, 3])

    def check_knows_no_label(self, remedy: str) -> None:
        if self.config.model.conditional and not self.config.train.label_dropout:
            raise UserError(f"This model was trained with train.label_dropout 0, so it needs a class. {remedy}.")

    def sources(self) -> list[str | None]:
        """The paths of its files and its data, which no output may overlap."""
        return [*self.origin.files, self.config.data.source, self.config.data.validation]

    def assign_weights(self, values: Mapping[str, np.ndarray | tf.Variable]) -> None:
        assign_all(self.unet.named_weights(), values)

    def digest(self) -> str:
        """Equal for two models just when they compute the same, rounding aside."""
        network = self.config.model.model_dump(exclude={"dropout", "precision", "recompute"}, exclude_defaults=True)
        diffusion = self.config.diffusion.model_dump(exclude_defaults=True)
        # Without the defaults, so that a setting added later leaves stored digests valid.
        digest = hashlib.sha256(json.dumps([network, diffusion, self.config.data.shape], sort_keys=True).encode())
        for _, weight in sorted(self.unet.named_weights().items()):
            digest.update(weight.numpy())
        return digest.hexdigest()

    def _interpret(self, output: tf.Tensor, x: tf.Tensor, t: tf.Tensor) -> Denoised:
        small, large = at(self.schedule.small_log_variance, t), at(self.schedule.large_log_variance, t)
        match self.config.diffusion.variance:
            case "fixedsmall":
                log_variance = small
            case "fixedlarge":
                log_variance = large
            case "learned":
                output, log_variance = tf.split(output, 2, axis=-1)
            case "learned_range":  # Nichol and Dhariwal 2021, eq. 15, whose upper end is beta at t = 0 too
                output, place = tf.split(output, 2, axis=-1)
                log_variance = small + (place + 1) / 2 * (at(np.log(self.schedule.betas), t) - small)
        return Denoised(self.parameterisation.x0(output, x, t), log_variance)


def assign_all(variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray | tf.Variable]) -> None:
    """Set every variable, or none: a missing, unused or misshapen value is an error."""
    problems = {
        "missing": variables.keys() - values.keys(),
        "unused": values.keys() - variables.keys(),
        "of another shape": {name for name in variables.keys() & values if variables[name].shape != values[name].shape},
    }
    for problem, names in problems.items():
        if names:
            raise UserError(
                f"The stored weights don't fit the model described with them: {len(names)} {problem}, such as "
                f"'{min(names)}'. Check that the files belong together."
            )
    for name, variable in variables.items():
        variable.assign(values[name])
