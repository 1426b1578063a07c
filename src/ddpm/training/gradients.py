"""One replica's losses and gradients, a microbatch at a time."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from ddpm.config import Config
from ddpm.errors import UserError, option
from ddpm.networks import building, keras_models
from ddpm.system import distribute, memory
from ddpm.training.objectives import MODEL, Objective

CPU_MICROBATCH_VALUES = 2**23
# The weights, their gradients and their averages, and at least one number from the optimizer.
TRAINING_COPIES = 4
# Whatever the microbatch: the pixels that are read ahead and, on a CPU, the float32 images, flips and noise.
BATCH_BYTES_A_VALUE = {"CPU": 16, "GPU": 6, "TPU": 6}
# Losses travel through the loops as a vector of this length, as their number is known only once they are traced.
MAX_LOSSES = 64


class Share(NamedTuple):
    """Some examples' share of the means over the whole batch. Shares are added up over microbatches and replicas."""

    losses: tf.Tensor
    """Those that `Gradients.loss_names` lists."""
    gradients: Mapping[str, Mapping[str, tf.Tensor]]
    """By group and weight."""
    changes: Mapping[str, Mapping[str, tf.Tensor]]
    """What layers such as BatchNormalization ask to be added to the weights that no gradient trains."""


def check_batch(config: Config, strategy: distribute.Strategy) -> None:
    replicas, size = strategy.num_replicas_in_sync, config.train.batch_size
    if size % replicas:
        raise UserError(
            f"train.batch_size ({size}) is shared equally among {replicas} replicas, so it must be a "
            f"multiple of {replicas}, such as {-(-size // replicas) * replicas}."
        )
    own = len(range(size)[distribute.host_share(strategy, size)])
    kind = distribute.device_kind(strategy)
    pixels = own * math.prod(config.data.shape) * BATCH_BYTES_A_VALUE[kind]
    memory.check(pixels, f"A batch of {size:,}", "train.batch_size or data.image_size")
    if kind == "CPU":
        needs, at_once = building.footprint(config), microbatch_size(config, size // replicas, kind)
        memory.check(TRAINING_COPIES * memory.FLOAT_BYTES * needs.weights, "Training this network", "model.width")
        memory.check_activations(needs.training_bytes, at_once, "train.microbatch_size", "data.image_size")


def microbatch_size(config: Config, per_replica: int, device_kind: str) -> int:
    """The largest divisor of a replica's batch within `train.microbatch_size`."""
    values = math.prod(config.data.image_size) * building.footprint(config).values_per_pixel
    most = config.train.microbatch_size or (
        max(1, CPU_MICROBATCH_VALUES // values) if device_kind == "CPU" else per_replica
    )
    return next(size for size in range(min(most, per_replica), 0, -1) if per_replica % size == 0)


class Gradients:
    def __init__(self, objective: Objective, config: Config, strategy: distribute.Strategy) -> None:
        self.objective, self.batch_size = objective, config.train.batch_size
        per_replica = self.batch_size // strategy.num_replicas_in_sync
        self.size = microbatch_size(config, per_replica, distribute.device_kind(strategy))
        variables = {group: keras_models.named_variables(network) for group, (network, _) in objective.groups.items()}
        self.trained = {
            group: {n: v.value for n, v in named.items() if v.trainable} for group, named in variables.items()
        }
        self._others = {
            group: {n: v for n, v in named.items() if not v.trainable and "float" in v.dtype}
            for group, named in variables.items()
        }
        self.loss_names: list[str] = []
        """Known once this has been traced. The first is the model's whole loss."""

    def __call__(self, batch: Any) -> Share:
        """This replica's share."""
        count = batch.dropout_keys.shape[0] // self.size
        if count == 1:
            return self._of_microbatch(batch)
        parts = tf.nest.map_structure(lambda field: tf.reshape(field, [count, self.size, *field.shape[1:]]), batch)

        def add_next(index: tf.Tensor, total: Share) -> Any:
            share = self._of_microbatch(tf.nest.map_structure(lambda field: field[index], parts))
            return index + 1, tf.nest.map_structure(tf.add, total, share)

        zeros = tf.nest.map_structure(lambda weight: tf.zeros(weight.shape), (self.trained, self._others))
        start = 0, Share(tf.zeros([MAX_LOSSES]), *zeros)
        return tf.while_loop(lambda index, _: index < count, add_next, start, parallel_iterations=1)[1]

    def _of_microbatch(self, batch: Any) -> Share:
        networks = [group.network for group in self.objective.groups.values()]
        with (
            tf.GradientTape(persistent=len(networks) > 1) as tape,
            keras_models.stateless(networks, batch.dropout_keys[0]) as scope,
        ):
            terms = tf.nest.map_structure(
                self._share_of, {group: dict(named) for group, named in self.objective.losses(batch).items()}
            )
            totals = {group: sum(named.values()) for group, named in terms.items()}
        losses = {"train/loss": totals[MODEL]}
        for group, named in terms.items():
            losses |= {f"{'loss' if group == MODEL else group}/{name}": term for name, term in named.items()}
        if len(losses) > MAX_LOSSES:
            raise UserError(f"{option.loss} has more than {MAX_LOSSES - 1} terms. Add some of them together.")
        self.loss_names = list(losses)

        def change(weight: Any) -> tf.Tensor:
            new = scope.get_current_value(weight)
            return tf.zeros(weight.shape) if new is None else (new - weight.value) * (self.size / self.batch_size)

        gradients = {
            group: _dense(tape.gradient(totals[group], weights), weights) for group, weights in self.trained.items()
        }
        vector = tf.pad(tf.stack(list(losses.values())), [[0, MAX_LOSSES - len(losses)]])
        return Share(vector, gradients, tf.nest.map_structure(change, self._others))

    def _share_of(self, term: tf.Tensor) -> tf.Tensor:
        term = tf.cast(term, tf.float32)
        return tf.reduce_sum(term if term.shape == [self.size] else tf.reduce_mean(term) * self.size) / self.batch_size


def _dense(gradients: Mapping[str, Any], weights: Mapping[str, tf.Variable]) -> dict[str, tf.Tensor]:
    """An embedding's gradient comes sparse, and an unused weight has none."""
    if all(gradient is None for gradient in gradients.values()):
        raise UserError("The loss doesn't depend on any trainable weight. Compute it from the network's output.")
    return {
        name: tf.zeros(weights[name].shape) if g is None else tf.convert_to_tensor(g) for name, g in gradients.items()
    }
