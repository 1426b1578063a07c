"""What training minimises, apart from how it is run: which weights learn, what is drawn, and the named losses."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ddpm.config import TrainConfig
from ddpm.diffusion.conditions import Conditions, dropped
from ddpm.diffusion.losses import Loss, denoising_loss
from ddpm.errors import UserError, option
from ddpm.model import DiffusionModel
from ddpm.system import randomness
from ddpm.system.randomness import Purpose

# The group of the model that the run is for. Only its weights are averaged, sampled and evaluated.
MODEL = "model"


class Group(NamedTuple):
    """Weights that learn together, with an optimizer and a learning rate of their own."""

    network: keras.Model
    settings: TrainConfig


class Objective(abc.ABC):
    groups: Mapping[str, Group]
    """One of them is `MODEL`."""

    @abc.abstractmethod
    def draw(self, x0: tf.Tensor, conditions: Conditions, keys: randomness.Keys) -> Any:
        """A named tuple of all that `losses` needs, with an entry for each example. One field is `dropout_keys`."""

    @abc.abstractmethod
    def losses(self, batch: Any) -> Mapping[str, Mapping[str, tf.Tensor]]:
        """For each group, the named terms whose sum it minimises. A term is averaged over all its values."""


class Batch(NamedTuple):
    x0: tf.Tensor
    t: tf.Tensor
    eps: tf.Tensor
    conditions: Conditions
    dropout_keys: tf.Tensor


class Denoising(Objective):
    """Algorithm 1 of the paper, with its loss or the user's."""

    def __init__(self, model: DiffusionModel, loss: Loss = denoising_loss) -> None:
        self.model, self.loss, self.groups = model, loss, {MODEL: Group(model.network, model.config.train)}

    def draw(self, x0: tf.Tensor, conditions: Conditions, keys: randomness.Keys) -> Batch:
        borders = np.cumsum(self.model.timestep_probabilities)[:-1].astype(np.float32)
        t = tf.reduce_sum(tf.cast(randomness.uniform(keys(Purpose.TIMESTEP))[:, None] >= borders, tf.int32), axis=1)
        eps = randomness.normal(keys(Purpose.TRAINING_NOISE), x0.shape[1:])
        if conditions:
            hidden = randomness.uniform(keys(Purpose.LABEL_DROPOUT)) < self.model.config.train.label_dropout
            conditions = dropped(conditions, hidden)
        return Batch(x0, t, eps, conditions, keys(Purpose.DROPOUT))

    def losses(self, batch: Batch) -> Mapping[str, Mapping[str, tf.Tensor]]:
        prediction = self.model.predict_noised(batch.x0, batch.t, batch.eps, batch.dropout_keys[0], **batch.conditions)
        penalties = self.model.network.losses  # from Keras's regularizers and `add_loss`
        terms = self.loss(prediction)
        if not (isinstance(terms, Mapping) and terms and all(map(tf.is_tensor, terms.values()))):
            raise UserError(
                f"{option.loss} must return its terms by name, as in {{'mse': error}}, and each must be a tensor."
            )
        return {
            MODEL: {**terms, "regularisation": sum(tf.cast(each, tf.float32) for each in penalties)}
            if penalties
            else terms
        }
