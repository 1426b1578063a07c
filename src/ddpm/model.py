"""`DiffusionModel`: a network with its schedule and codec. Only this knows what the network predicts."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from ddpm.config import Config
from ddpm.data.codec import codec_for
from ddpm.diffusion import bound
from ddpm.diffusion.conditions import blank
from ddpm.diffusion.losses import Prediction, denoising_loss
from ddpm.diffusion.parameterisation import Parameterisation
from ddpm.diffusion.process import add_noise, at
from ddpm.diffusion.schedule import Schedule
from ddpm.diffusion.weighting import timestep_probabilities
from ddpm.errors import NumericalError, UserError, option
from ddpm.networks import building, keras_models
from ddpm.system import distribute, memory

# How many pixels at once keep a CPU's caches warm, and an accelerator busy.
INFERENCE_PIXELS = {"CPU": 2**14, "GPU": 2**19, "TPU": 2**19}


class Denoised(NamedTuple):
    x0: tf.Tensor
    """The predicted image, unclipped."""
    log_variance: tf.Tensor
    """The log variance of the step from t to t - 1. It broadcasts over the image."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model's weights came from, for reports."""

    name: str | None = None
    weights: str | None = None
    step: int | None = None
    run: str | None = None
    """The folder of the run, if it is one of ours."""
    data_digest: str | None = None
    """A hash of the images that the run trained on, followed by one of their labels."""
    files: tuple[str, ...] = ()
    """What the model was read from."""


class DiffusionModel(keras.Model):
    """Make it inside `strategy.scope()`; it then runs on that strategy, which it keeps as `distribute_strategy`."""

    def __init__(self, config: Config, network: building.Network | None = None) -> None:
        """`network` stands in for the one that `config.model.network` names, if that is not registered."""
        super().__init__(name="diffusion", dtype="float32")
        self.config, self.origin, self.codec = config, Origin(), codec_for(config.data)
        self.schedule = Schedule(config.diffusion)
        self.parameterisation = Parameterisation(config.diffusion.prediction, self.schedule)
        self.timestep_probabilities = timestep_probabilities(self.schedule, config.train.log_sigma)
        # The authors clip x0 on the way to the reverse step's mean, but not a mean that is predicted directly.
        self.clips_mean = config.diffusion.prediction != "xprev"
        x = tf.zeros([1, *self.codec.shape])
        self.network = building.build(config, network, x, blank(config, x))
        self._make_another = functools.partial(DiffusionModel, network=network)
        self.built = True

    @property
    def unet(self) -> keras.Model:
        """Another name for `network`."""
        return self.network

    def call(self, x: tf.Tensor, t: tf.Tensor, **conditions: tf.Tensor) -> Denoised:
        return self.denoise(self.network, x, t, **conditions)

    def denoise(self, network: keras.Model, x: tf.Tensor, t: tf.Tensor, **conditions: tf.Tensor) -> Denoised:
        """`call`, through a faster form of the model's network. Conditions that are left out are blank."""
        output = keras_models.call(network, x, t, {**blank(self.config, x), **conditions})
        return self._interpret(output, x, t)

    def predict_noised(
        self, x0: tf.Tensor, t: tf.Tensor, eps: tf.Tensor, dropout_key: tf.Tensor | None = None, **conditions: tf.Tensor
    ) -> Prediction:
        """Noise the images and call the network, which is in training mode if there is a `dropout_key`."""
        x, told = add_noise(self.schedule, x0, t, eps), {**blank(self.config, x0), **conditions}
        output = keras_models.call(self.network, x, t, told, dropout_key)
        mean = output[..., : x.shape[-1]] if self.config.diffusion.learns_variance else output
        noising = x0, t, eps, at(self.schedule.alpha, t), at(self.schedule.sigma, t), x
        target = self.parameterisation.target(x0, eps, t)
        return Prediction(*noising, told, mean, target, *self._interpret(output, x, t), self)

    def training_loss(self, x0: tf.Tensor, t: tf.Tensor, eps: tf.Tensor, **conditions: tf.Tensor) -> tf.Tensor:
        """Each example's denoising loss, without dropout."""
        return sum(denoising_loss(self.predict_noised(x0, t, eps, **conditions)).values())

    def bound_term(self, x0: tf.Tensor, t: tf.Tensor, eps: tf.Tensor, **conditions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Each example's term of the bound as the paper evaluates it, and the mean squared error of its x0."""
        p = self.predict_noised(x0, t, eps, **conditions)
        clipped = tf.clip_by_value(p.predicted_x0, -1.0, 1.0)
        term = bound.step_term(
            self.schedule, x0, p.x, t, clipped if self.clips_mean else p.predicted_x0, p.log_variance
        )
        return term, tf.reduce_mean(tf.square(clipped - x0), axis=[1, 2, 3])

    def fit(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "A diffusion model is trained with ddpm.train, not with Keras's compile and fit. It takes your own "
            "`network`, `loss` and `callbacks`, and `init_from` to go on from a stored model."
        )

    compile = train_on_batch = fit

    def to_pixels(self, x: np.ndarray) -> np.ndarray:
        return self.codec.decode(check_finite(x)).numpy()

    def view(self, images: np.ndarray) -> np.ndarray:
        """Its results as uint8, to be looked at."""
        return np.asarray(self.codec.view(images))

    def inference_batch(self, count: int, guidance: float = 1, kind: str | None = None) -> int:
        """How many of `count` images one replica should take at once. Guidance gives the network each of them twice."""
        kind = kind or distribute.device_kind(self.distribute_strategy)
        fitting = min(max(1, INFERENCE_PIXELS[kind] // math.prod(self.codec.shape[:2])), 256)
        most = self.config.sample.batch_size or (fitting if guidance == 1 else -(-fitting // 2))
        if kind == "CPU":
            each = building.footprint(self.config).inference_bytes
            memory.check_activations(each, min(most, count), option.batch_size, option.image_size)
        return most

    def check_knows_no_label(self, remedy: str) -> None:
        if self.config.model.conditional and not self.config.train.label_dropout:
            raise UserError(f"This model was trained with train.label_dropout 0, so it needs a class. {remedy}.")

    def sources(self) -> list[str | None]:
        """The paths of its files and its data, which no output may overlap."""
        return [*self.origin.files, self.config.data.source, self.config.data.validation]

    def assign_weights(self, values: Mapping[str, np.ndarray | tf.Variable]) -> None:
        assign_all(self.named_weights(), values)

    def named_weights(self) -> dict[str, tf.Variable]:
        return keras_models.named_weights(self.network)

    def fresh_copy(self) -> "DiffusionModel":
        """A model like this one, under the strategy whose scope is entered. Its weights are still to be assigned."""
        return self._make_another(self.config)

    def digest(self) -> str:
        """A hash that two models share exactly when they compute the same function, apart from rounding."""
        network = self.config.model.model_dump(exclude={"dropout", "precision", "recompute"}, exclude_defaults=True)
        diffusion = self.config.diffusion.model_dump(exclude_defaults=True)
        # Without the defaults, so that a setting added later leaves stored digests valid.
        described = [
            network,
            diffusion,
            self.config.data.shape,
            *[self.codec.values] * (not self.codec.values.are_pictures),
        ]
        digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
        for _, weight in sorted(self.named_weights().items()):
            digest.update(weight.numpy().tobytes())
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


def check_finite(x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        raise NumericalError(
            "The model produced non-finite pixels. Its weights have probably diverged; try an earlier checkpoint."
        )
    return x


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
