"""The compiled part of training: draw, take the gradient, update and average, with many steps to a call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ddpm.data.augmentation import augment
from ddpm.diffusion.conditions import Conditions
from ddpm.model import DiffusionModel
from ddpm.system import distribute, private_tensorflow, randomness
from ddpm.training.gradients import MAX_LOSSES, Gradients, Share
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
            self.averages = {name: tf.Variable(w.read_value(), trainable=False) for name, w in self.weights.items()}
        self.learning_rate = self.learners[MODEL].learning_rate
        self._draw, self._share, self._apply = (
            distribute.compiled(self.strategy, part) for part in (self._draw_for, self.gradients, self._apply_share)
        )
        # XLA can't compile the sum over GPUs, so with several of them a step stays in those three parts.
        self._alone = isinstance(self.strategy, tf.distribute.OneDeviceStrategy)
        self.take = distribute.compiled(self.strategy, self._take) if self._alone else self._take
        self.run = distribute.traced(self._run)
        weights = list(self.weights.values())
        self._norm = distribute.on_replicas(
            self.strategy, lambda: tf.linalg.global_norm([tf.cast(weight, tf.float32) for weight in weights])
        )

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
        return float(self.strategy.experimental_local_results(self._norm())[0]) / self.model.count_params() ** 0.5

    def _run(self, batches: distribute.Feed, first: tf.Tensor, stop: tf.Tensor) -> tuple[Totals, tf.Tensor]:
        """Take steps `first` to `stop`, which are tensors so that this is traced once.

        Also returns the step count after the last step that was applied, or 0. The loop counts in int32, which stays
        on the host, and the step in int64, which stays on the device. So neither waits for the other.
        """

        def body(left: tf.Tensor, *progress: Any) -> Any:
            results = self.strategy.run(self.take, (*distribute.next_batch(self.strategy, batches), *progress))
            return left - 1, *self.strategy.experimental_local_results(results)[0]  # they are the same on all

        start = tf.cast(stop - first, tf.int32), first, Totals(), tf.zeros_like(first)
        return tf.while_loop(lambda left, *_: left > 0, body, start, parallel_iterations=1)[2:]

    def _take(
        self, images: tf.Tensor, conditions: Conditions, step: tf.Tensor, totals: Totals, last_good: tf.Tensor
    ) -> tuple[tf.Tensor, Totals, tf.Tensor]:
        """One step on one replica. It returns the last three arguments as they are afterwards."""
        result = self.update(self.draw(images, conditions, step), step)
        last_good = tf.where(result.applied > 0, step + 1, last_good)
        return step + 1, tf.nest.map_structure(tf.add, totals, result), last_good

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
        share = self._share(batch)
        return self._apply(share if self._alone else tf.distribute.get_replica_context().all_reduce("SUM", share), step)

    def _apply_share(self, share: Share, step: tf.Tensor) -> Totals:
        losses, gradients, changes = share
        norms = {name: tf.linalg.global_norm(list(own.values())) for name, own in gradients.items()}
        finite = tf.reduce_all(tf.math.is_finite(tf.concat([losses, list(norms.values())], 0)))

        def learn() -> None:
            for name, learner in self.learners.items():
                learner.update(gradients[name], norms[name], changes[name], step)

        self._only_if(finite, learn)
        count = tf.cast(step, tf.float32)
        decay = tf.minimum(self.config.train.ema_decay, (1 + count) / (10 + count))
        shadows = [(weight, self.averages[name]) for name, weight in self.weights.items() if weight.dtype.is_floating]
        private_tensorflow.move_averages(tf.where(finite, decay, 1.0), shadows)
        return Totals(tf.where(finite, losses, 0.0), tf.where(finite, norms[MODEL], 0.0), tf.cast(finite, tf.float32))

    def _only_if(self, condition: tf.Tensor, learn: Callable[[], None]) -> None:
        """A GPU's branch is chosen by the host, which would wait. So a GPU always learns, and then keeps old or new."""
        if distribute.device_kind(self.strategy) != "GPU":
            tf.cond(condition, learn, lambda: None)
            return
        variables = [v for group, values in self.state.items() if group != "ema" for v in values.values()]
        before = [variable.read_value() for variable in variables]
        learn()
        for variable, old in zip(variables, before, strict=True):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.where(condition, variable.read_value(), old))
