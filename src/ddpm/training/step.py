"""The compiled part of training: algorithm 1 on every replica, many steps to a call."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ddpm.data.labels import NO_LABEL
from ddpm.diffusion.process import from_pixels
from ddpm.model import DiffusionModel
from ddpm.system import distribute, randomness
from ddpm.system.private_tensorflow import registry_restored
from ddpm.system.randomness import Purpose
from ddpm.training.gradients import Batch, loss_and_gradients, microbatch_size
from ddpm.training.muon import Muon
from ddpm.training.optimizers import Adam, Optimizer, RMSProp, decay_kernels

OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "rmsprop": RMSProp, "muon": Muon}


class Totals(NamedTuple):
    """Sums over the steps that were applied, and their number."""

    loss: Any = 0.0
    gradient_norm: Any = 0.0
    applied: Any = 0.0


class TrainStep:
    def __init__(self, model: DiffusionModel) -> None:
        self.model, self.config, self.strategy = model, model.config, model.distribute_strategy
        self.weights = model.unet.named_weights()
        with self.strategy.scope():
            self.optimizer = OPTIMIZERS[self.config.train.optimizer](self.weights)
            # The decay is a variable, so that it can ramp up and can be 1 on a skipped step.
            self._decay = tf.Variable(1.0, trainable=False)
            self.averages = {name: tf.Variable(w.read_value(), trainable=False) for name, w in self.weights.items()}
        self._ema = tf.train.ExponentialMovingAverage(self._decay)
        # It is given its shadow variables, as it fails to make them for weights that span several TPU cores.
        self._ema._averages.update({weight.ref(): self.averages[name] for name, weight in self.weights.items()})
        per_replica = self.config.train.batch_size // self.strategy.num_replicas_in_sync
        size = microbatch_size(self.config, per_replica, distribute.device_kind(self.strategy))
        self._gradients = distribute.compiled(self.strategy, functools.partial(loss_and_gradients, model, size))
        self._draw = distribute.compiled(self.strategy, self._draw_for)
        self.run = distribute.traced(self._run)

    @property
    def state(self) -> dict[str, Mapping[str, tf.Variable]]:
        """All that a checkpoint needs beside the step."""
        return {"ema": self.averages, "raw": self.weights, "optimizer": self.optimizer.slots}

    def learning_rate(self, step: tf.Tensor | int) -> tf.Tensor:
        train = self.config.train
        count = tf.cast(step, tf.float32)
        warm = tf.minimum(count / train.warmup_steps, 1) if train.warmup_steps else tf.ones([])
        done = tf.clip_by_value((count - train.warmup_steps) / max(train.steps - train.warmup_steps, 1), 0, 1)
        left = {"none": 1, "linear": 1 - done, "cosine": (1 + tf.cos(np.pi * done)) / 2}[train.learning_rate_decay]
        return train.learning_rate * warm * left

    def parameter_norm(self) -> float:
        """The root mean square of all weights."""
        squares = sum(np.square(weight.numpy()).sum(dtype=np.float64) for weight in self.weights.values())
        return float(np.sqrt(squares / self.model.count_params()))

    @registry_restored()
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

    def draw(self, images: tf.Tensor, labels: tf.Tensor, step: tf.Tensor) -> Batch:
        """This replica's flips, timesteps and noise, which depend only on each example's place in the batch."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        batch = self._draw(images, labels, tf.cast(step, tf.int64), tf.cast(replica, tf.int32))
        x0, eps = (distribute.across_cores(self.strategy, values) for values in (batch.x0, batch.eps))
        return batch._replace(x0=x0, eps=eps)

    def _draw_for(self, images: tf.Tensor, labels: tf.Tensor, step: tf.Tensor, replica: tf.Tensor) -> Batch:
        examples = replica * images.shape[0] + tf.range(images.shape[0])

        def keys(purpose: Purpose) -> tf.Tensor:
            return randomness.key(self.config.seed, purpose, step, examples)

        x0 = from_pixels(images)
        if self.config.data.flip:
            x0 = tf.where(randomness.uniform(keys(Purpose.FLIP), (1, 1, 1)) < 0.5, tf.reverse(x0, [2]), x0)
        borders = np.cumsum(self.model.timestep_probabilities)[:-1].astype(np.float32)
        t = tf.reduce_sum(tf.cast(randomness.uniform(keys(Purpose.TIMESTEP))[:, None] >= borders, tf.int32), axis=1)
        eps = randomness.normal(keys(Purpose.TRAINING_NOISE), x0.shape[1:])
        if self.config.model.conditional:
            dropped = randomness.uniform(keys(Purpose.LABEL_DROPOUT)) < self.config.train.label_dropout
            labels = tf.where(dropped, NO_LABEL, labels)
        return Batch(x0, t, eps, labels, keys(Purpose.DROPOUT))

    def update(self, batch: Batch, step: tf.Tensor) -> Totals:
        """One update from the whole batch's gradient, or none if that is not finite."""
        context = tf.distribute.get_replica_context()
        loss, gradients = context.all_reduce("SUM", self._gradients(batch))
        norm = tf.linalg.global_norm(list(gradients.values()))
        finite = tf.math.is_finite(norm) & tf.math.is_finite(loss)

        def apply() -> None:
            scale = self.config.train.clip_norm / tf.maximum(norm, self.config.train.clip_norm)
            clipped = {name: gradient * scale for name, gradient in gradients.items()}
            rate = self.learning_rate(step)
            if self.config.train.weight_decay:
                decay_kernels(self.weights, rate * self.config.train.weight_decay)
            self.optimizer.apply(clipped, rate, step)

        tf.cond(finite, apply, lambda: None)
        count = tf.cast(step, tf.float32)
        decay = tf.minimum(self.config.train.ema_decay, (1 + count) / (10 + count))
        # In a replica's context the moving average would all-reduce every weight.
        context.merge_call(self._average, (tf.where(finite, decay, 1.0),))
        return Totals(tf.where(finite, loss, 0.0), tf.where(finite, norm, 0.0), tf.cast(finite, tf.float32))

    def _average(self, strategy: distribute.Strategy, decay: Any) -> None:
        self._decay.assign(strategy.experimental_local_results(decay)[0])
        self._ema.apply(list(self.weights.values()))
