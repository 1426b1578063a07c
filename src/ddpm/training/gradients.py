"""One replica's loss and gradient, a microbatch at a time."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from ddpm.config import Config
from ddpm.errors import UserError
from ddpm.model import DiffusionModel
from ddpm.system import distribute, memory

# Pixels times the network's width.
CPU_MICROBATCH_VALUES = 2**23


class Batch(NamedTuple):
    """Each example's inputs to the loss."""

    x0: tf.Tensor
    t: tf.Tensor
    eps: tf.Tensor
    labels: tf.Tensor
    dropout_keys: tf.Tensor


def check_batch(config: Config, strategy: distribute.Strategy) -> None:
    replicas, size = strategy.num_replicas_in_sync, config.train.batch_size
    if size % replicas:
        raise UserError(
            f"train.batch_size ({size}) is shared equally among {replicas} replicas, so it must be a "
            f"multiple of {replicas}, such as {-(-size // replicas) * replicas}."
        )
    own = len(range(size)[distribute.host_share(strategy, size)])
    kind = distribute.device_kind(strategy)
    memory.check_training(config, kind, own, microbatch_size(config, size // replicas, kind))


def microbatch_size(config: Config, per_replica: int, device_kind: str) -> int:
    """The largest divisor of a replica's batch within `train.microbatch_size`."""
    on_cpu = max(1, CPU_MICROBATCH_VALUES // (math.prod(config.data.image_size) * config.model.width))
    most = config.train.microbatch_size or (on_cpu if device_kind == "CPU" else per_replica)
    return next(size for size in range(min(most, per_replica), 0, -1) if per_replica % size == 0)


def loss_and_gradients(model: DiffusionModel, size: int, batch: Batch) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """This replica's part of the global batch's mean, in microbatches of `size`."""
    weights = model.unet.named_weights()

    def of(part: Batch) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            losses = model.training_loss(part.x0, part.t, part.eps, part.labels, part.dropout_keys[0])
            loss = tf.reduce_sum(losses) / model.config.train.batch_size
        return loss, tape.gradient(loss, weights)

    count = batch.x0.shape[0] // size
    if count == 1:
        return of(batch)
    parts = [tf.reshape(field, [count, size, *field.shape[1:]]) for field in batch]

    def add_next(index: tf.Tensor, total: Any) -> Any:
        return index + 1, tf.nest.map_structure(tf.add, total, of(Batch(*(field[index] for field in parts))))

    zero = tf.zeros([]), {name: tf.zeros(weight.shape) for name, weight in weights.items()}
    return tf.while_loop(lambda index, _: index < count, add_next, (0, zero), parallel_iterations=1)[1]
