"""One group of weights with its optimizer, learning rate, clipping and weight decay."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ddpm.networks.keras_models import named_weights
from ddpm.training.muon import Muon
from ddpm.training.objectives import Group
from ddpm.training.optimizers import Adam, Optimizer, RMSProp

OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "rmsprop": RMSProp, "muon": Muon}


class Learner:
    """Make it in the strategy's scope."""

    def __init__(self, group: Group, trained: Mapping[str, tf.Variable]) -> None:
        self.settings, self.weights = group.settings, named_weights(group.network)
        self.optimizer = OPTIMIZERS[self.settings.optimizer](trained, getattr(group.network, "outer_layers", ()))

    def learning_rate(self, step: tf.Tensor | int) -> tf.Tensor:
        train, count = self.settings, tf.cast(step, tf.float32)
        warm = tf.minimum(count / train.warmup_steps, 1) if train.warmup_steps else tf.ones([])
        done = tf.clip_by_value((count - train.warmup_steps) / max(train.steps - train.warmup_steps, 1), 0, 1)
        left = {"none": 1, "linear": 1 - done, "cosine": (1 + tf.cos(np.pi * done)) / 2}[train.learning_rate_decay]
        return train.learning_rate * warm * left

    def update(
        self, gradients: Mapping[str, tf.Tensor], norm: tf.Tensor, changes: Mapping[str, tf.Tensor], step: tf.Tensor
    ) -> None:
        """Each replica applies the same update to its own copy. `changes` are to the weights that have no gradient."""
        scale, rate = self.settings.clip_norm / tf.maximum(norm, self.settings.clip_norm), self.learning_rate(step)
        if self.settings.weight_decay:
            self.optimizer.decay_kernels(rate * self.settings.weight_decay)
        self.optimizer.apply({name: gradient * scale for name, gradient in gradients.items()}, rate, step)
        for name, change in changes.items():
            tf.raw_ops.AssignAddVariableOp(resource=self.weights[name].handle, value=change)
