"""The compiled part of training: draw, take the gradient, update and average, with many steps to a call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ddpm.data.augmentation import augment
from ddpm.diffusion.conditions import Conditions
from ddpm.model import DiffusionModel
from ddpm.system import distribute, private_tensorflow, randomness
from ddpm.training.gradients import MAX_LOSSES, Gradients
from ddpm.training.learner import Learner
from ddpm.training.objectives import MODEL, Denoising, Objective


class Totals(NamedTuple):
    """Sums over the steps that were applied, and their number."""

    losses: Any = np.zeros(MAX_LOSSES, np.float32)
    gradient_norm: Any = 0.0
    applied: Any = 0.0

    @property
    def loss(self) -> Any:
        return self.losses[0]


class TrainStep:
    def __init__(self, model: DiffusionModel, objective: Objective | None = None) -> None:
        self.model, self.config, self.strategy = model, model.config, model.distribute_strategy
        self.objective = objective or Denoising(model)
        self.gradients, self.weights = Gradients(self.objective, self.config, self.strategy), model.named_weights()
        with self.strategy.scope():
            self.learners = {
                name: Learner(group, self.gradients.trained[name]) for name, group in self.objective.groups.items()
            }
            # The decay is a variable, so that it can ramp up and can be 1 on a skipped step.
            self._decay = tf.Variable(1.0, trainable=False)
            self.averages = {name: tf.Variable(w.read_value(), trainable=False) for name, w in self.weights.items()}
        self._averaged = {name: weight for name, weight in self.weights.items() if weight.dtype.is_floating}
        shadows = [(weight, self.averages[name]) for name, weight in self._averaged.items()]
        self._ema = private_tensorflow.moving_average(self._decay, shadows)
        self.learning_rate = self.learners[MODEL].learning_rate
        self._share = distribute.compiled(self.strategy, self.gradients)
        self._draw = distribute.compiled(self.strategy, self._draw_for)
        self.run = distribute.traced(self._run)

    @property
    def state(self) -> dict[str, Mapping[str, tf.Variable]]:
        """All that a checkpoint needs beside the step, under the names of its files."""
        state: dict[str, Mapping[str, tf.Variable]] = {"ema": self.averages}
        for name, learner in self.learners.items():
            prefix = "" if name == MODEL else f"{name}_"
            state |= {f"{prefix}raw": learner.weights, f"{prefix}optimizer": learner.optimizer.slots}
        return state

    def parameter_norm(self) -> float:
        """The root mean square of all weights."""
        squares = sum(np.square(weight.numpy()).sum(dtype=np.float64) for weight in self.weights.values())
        return float(np.sqrt(squares / self.model.count_params()))

    def _run(self, batches: tf.data.Iterator, first: tf.Tensor, stop: tf.Tensor) -> tuple[Totals, tf.Tensor]:
        """Take steps `first` to `stop`, which are tensors so that this is traced once.

        Also returns the step count after the last step that was applied, or 0.
        """

        def body(step: tf.Tensor, totals: Totals, last_good: tf.Tensor) -> tuple[tf.Tensor, Totals, tf.Tensor]:
            batch = distribute.shard(self.strategy, next(batches))
            result = self.strategy.run(lambda x, y, at: self.update(self.draw(x, y, at), at), (*batch, step))
            same_on_all = self.strategy.experimental_local_results(result)[0]
            last_good = tf.where(same_on_all.applied > 0, step + 1, last_good)
            return step + 1, tf.nest.map_structure(tf.add, totals, same_on_all), last_good

        start = first, Totals(), tf.zeros_like(first)
        return tf.while_loop(lambda step, *_: step < stop, body, start, parallel_iterations=1)[1:]

    def draw(self, images: tf.Tensor, conditions: Conditions, step: tf.Tensor) -> Any:
        """This replica's batch for the objective. Its random numbers depend only on each example's place."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        batch = self._draw(images, conditions, tf.cast(step, tf.int64), tf.cast(replica, tf.int32))
        return tf.nest.map_structure(
            lambda x: distribute.across_cores(self.strategy, x) if x.shape.rank == 4 else x, batch
        )

    def _draw_for(self, images: tf.Tensor, conditions: Conditions, step: tf.Tensor, replica: tf.Tensor) -> Any:
        examples = replica * images.shape[0] + tf.range(images.shape[0])

        def keys(purpose: randomness.Purpose) -> tf.Tensor:
            return randomness.key(self.config.seed, purpose, step, examples)

        return self.objective.draw(augment(self.config.data, self.model.codec.encode(images), keys), conditions, keys)

    def update(self, batch: Any, step: tf.Tensor) -> Totals:
        """One update of every group from the whole batch's gradients, or none if any of those is not finite."""
        context = tf.distribute.get_replica_context()
        losses, gradients, changes = context.all_reduce("SUM", self._share(batch))
        norms = {name: tf.linalg.global_norm(list(own.values())) for name, own in gradients.items()}
        finite = tf.reduce_all(tf.math.is_finite(tf.concat([losses, list(norms.values())], 0)))

        def apply() -> None:
            for name, learner in self.learners.items():
                learner.update(gradients[name], norms[name], changes[name], step)

        tf.cond(finite, apply, lambda: None)
        count = tf.cast(step, tf.float32)
        decay = tf.minimum(self.config.train.ema_decay, (1 + count) / (10 + count))
        # In a replica's context the moving average would all-reduce every weight.
        context.merge_call(self._average, (tf.where(finite, decay, 1.0),))
        return Totals(tf.where(finite, losses, 0.0), tf.where(finite, norms[MODEL], 0.0), tf.cast(finite, tf.float32))

    def _average(self, strategy: distribute.Strategy, decay: Any) -> None:
        self._decay.assign(strategy.experimental_local_results(decay)[0])
        self._ema.apply(list(self._averaged.values()))
