"""What a network's output means. Every choice is linear in the image and the noise, so each is a few tables."""

import numpy as np
import tensorflow as tf

from ddpm.config.schema import Prediction
from ddpm.diffusion.process import at
from ddpm.diffusion.schedule import Schedule


class Parameterisation:
    """The ideal output is `x0_coefficient[t] * x0 + eps_coefficient[t] * eps`."""

    def __init__(self, prediction: Prediction, schedule: Schedule) -> None:
        alpha, sigma = schedule.alpha, schedule.sigma
        zero, one = np.zeros_like(alpha), np.ones_like(alpha)
        self._x0_coefficient, self._eps_coefficient = {
            "eps": (zero, one),
            "xstart": (one, zero),
            "xprev": (schedule.posterior_x0 + schedule.posterior_x * alpha, schedule.posterior_x * sigma),
            "v": (-sigma, alpha),  # Salimans and Ho 2022
        }[prediction]
        # That equation and x = alpha * x0 + sigma * eps, solved for x0.
        determinant = alpha * self._eps_coefficient - sigma * self._x0_coefficient
        self._x0_from_x = self._eps_coefficient / determinant
        self.x0_from_output = -sigma / determinant

    def target(self, x0: tf.Tensor, eps: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        return at(self._x0_coefficient, t) * x0 + at(self._eps_coefficient, t) * eps

    def x0(self, output: tf.Tensor, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        return at(self._x0_from_x, t) * x + at(self.x0_from_output, t) * output
