"""Running functions on a strategy's replicas, and moving batches to and from them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from ddpm.errors import UserError, option
from ddpm.system import private_tensorflow
from ddpm.system.runtime import on_this_machine

Strategy: TypeAlias = tf.distribute.Strategy
Feed: TypeAlias = Iterator | list[Iterator]


def across_cores(strategy: Strategy, images: tf.Tensor) -> tf.Tensor:
    """Split NHWC images into bands, one for each core of a TPU replica. XLA carries the split through the network."""
    cores = getattr(strategy, "cores_per_replica", 1)
    if images.shape[1] % cores:
        raise UserError(f"{option.cores_per_replica} ({cores}) must divide the image height ({images.shape[1]}).")
    return strategy.experimental_split_to_logical_devices(images, [1, cores, 1, 1]) if cores > 1 else images


def device_kind(strategy: Strategy) -> str:
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return "TPU"
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type or "CPU"


def drives_workers(strategy: Strategy) -> bool:
    """Whether the devices belong to other processes, which this one sends its graphs to, as on a pod."""
    job = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).job
    return job not in (None, "localhost") and not has_workers(strategy)


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Otherwise a recent GPU multiplies float32 as TF32, and a TPU as bfloat16. A function must first run in here."""
    earlier = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(earlier)


def best_products(strategy: Strategy) -> str:
    """The precision of products under `full_float32`, which can't reach the workers of a pod."""
    return "bfloat16" if device_kind(strategy) == "TPU" and drives_workers(strategy) else "float32"


def traced(function: Callable, jit_compile: bool = False) -> Callable:
    """A `tf.function` whose graphs are freed with it. It is meant to be traced once for each batch size."""

    def call(*arguments: Any) -> Any:  # a lambda's name would not be valid under TPUStrategy
        with private_tensorflow.forgetting_custom_gradients():
            return function(*arguments)

    graph = tf.function(call, autograph=False, jit_compile=jit_compile or None)
    private_tensorflow.allow_retracing(graph)
    return graph


def compiled(strategy: Strategy, function: Callable) -> Callable:
    """`function`, to be called on a replica, under XLA where that is faster.

    A TPU compiles everything anyway, and on a CPU oneDNN's kernels beat XLA's.
    """
    return traced(function, jit_compile=True) if device_kind(strategy) == "GPU" else function


def on_replicas(strategy: Strategy, function: Callable) -> Callable:
    """`function` as one graph that runs it on every replica."""
    function = compiled(strategy, function)

    def on_one(*arguments: Any) -> Any:  # given a `tf.function`, a strategy may put all replicas inside it
        return function(*arguments)

    return traced(lambda *arguments: strategy.run(on_one, arguments))


def has_workers(strategy: Strategy) -> bool:
    """Whether other processes run the same program in step with this one."""
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: Strategy) -> bool:
    """Whether this process writes the files."""
    return not has_workers(strategy) or strategy.extended.should_checkpoint


def local_replicas(strategy: Strategy) -> list[int]:
    """The numbers of the replicas that this process feeds."""
    numbers: list[int] = []
    strategy.experimental_distribute_values_from_function(lambda at: numbers.append(at.replica_id_in_sync_group))
    return numbers


def host_share(strategy: Strategy, batch_size: int) -> slice:
    """The part of a global batch that this process feeds."""
    each, replicas = batch_size // strategy.num_replicas_in_sync, local_replicas(strategy)
    return slice(replicas[0] * each, (replicas[-1] + 1) * each)


def shard(strategy: Strategy, share: Any) -> Any:
    """Split this process's share of a batch, a nest of tensors, among its replicas."""
    count = len(local_replicas(strategy))
    return tf.nest.map_structure(lambda tensor: _per_replica(strategy, tf.split(tensor, count)), share)


def _per_replica(strategy: Strategy, parts: Sequence[tf.Tensor]) -> Any:
    by_replica = dict(zip(local_replicas(strategy), parts, strict=True))
    return strategy.experimental_distribute_values_from_function(lambda at: by_replica[at.replica_id_in_sync_group])


def gather(strategy: Strategy, per_replica: Any) -> np.ndarray:
    """The whole batch, in order, on every host."""
    if has_workers(strategy):
        return _gathering(strategy)(per_replica).numpy()
    return np.concatenate(strategy.experimental_local_results(per_replica))


@functools.cache
def _gathering(strategy: Strategy) -> Callable:
    """Called eagerly, `strategy.gather` would trace a new function each time, and never free it."""
    return traced(lambda per_replica: strategy.gather(per_replica, axis=0))


def feed(strategy: Strategy, make: Callable[[slice], tf.data.Dataset], batch_size: int) -> Feed:
    """For `next_batch`. `make` gives an endless data set of one part of each global batch.

    Each device gets a pipeline that copies the coming batches to it while it works. TensorFlow's distributed iterator
    does the same, but it would run on a pod's workers, and closing it may wait a minute for its tuning thread.
    """
    share, devices = host_share(strategy, batch_size), strategy.extended.worker_devices
    if device_kind(strategy) == "TPU" or drives_workers(strategy):
        with on_this_machine():
            return iter(make(share))
    untuned, each = tf.data.Options(), batch_size // strategy.num_replicas_in_sync
    untuned.autotune.enabled = False
    parts = (make(slice(start, start + each)) for start in range(share.start, share.stop, each))
    ahead = (
        tf.data.experimental.prefetch_to_device(device, 2)(part) for device, part in zip(devices, parts, strict=True)
    )
    return [iter(part.with_options(untuned)) for part in ahead]


def next_batch(strategy: Strategy, batches: Feed) -> Any:
    if not isinstance(batches, list):
        return shard(strategy, next(batches))
    return tf.nest.map_structure(lambda *parts: _per_replica(strategy, parts), *map(next, batches))


def from_all_hosts(strategy: Strategy, value: int) -> np.ndarray:
    """Each process's `value`, the chief's first, so that all can make the same decision."""
    if not has_workers(strategy):
        return np.array([value])
    return gather(strategy, shard(strategy, np.full(len(local_replicas(strategy)), value, np.int64)))


def even_batch_size(strategy: Strategy, count: int, most_per_replica: int) -> int:
    """The global batch size that covers `count` examples in the fewest batches, with the least padding."""
    replicas = strategy.num_replicas_in_sync
    batches = -(-count // (most_per_replica * replicas))
    return -(-count // (batches * replicas)) * replicas
