"""Every use of TensorFlow's private parts. None has a public equivalent, and a test checks that each still works."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, values_util
from tensorflow.python.eager import record
from tensorflow.python.framework import ops


def with_own_gradient(function: Callable[..., tuple[tf.Tensor, Callable]]) -> Callable[..., tf.Tensor]:
    """Like `tf.custom_gradient`, which would keep every graph that it is traced in, weights and all, for good."""

    @functools.wraps(function)
    def taped(*inputs: tf.Tensor) -> tf.Tensor:
        tensors = list(map(tf.convert_to_tensor, inputs))
        with record.stop_recording():
            output, gradient = function(*tensors)
        record.record_operation(function.__name__, [output], tensors, gradient)
        return output

    return taped


@contextlib.contextmanager
def forgetting_custom_gradients() -> Iterator[None]:
    """Around a whole trace, this frees its graph from each `tf.custom_gradient` in it, such as `all_reduce`'s."""
    registry = ops._gradient_registry._registry
    earlier = set(registry)
    try:
        yield
    finally:
        for name in registry.keys() - earlier:
            if name.startswith("CustomGradient-"):
                del registry[name]


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def allow_retracing(function: Callable) -> None:
    """Stop TensorFlow from warning that this `tf.function` is traced often."""
    function._omit_frequent_tracing_warning = True  # type: ignore[attr-defined]


def move_averages(decay: tf.Tensor, shadows: Sequence[tuple[tf.Variable, tf.Variable]]) -> None:
    """Apply `ExponentialMovingAverage` to this replica's own copy of each weight and its shadow.

    Left alone it would all-reduce every weight, which XLA can't compile on a GPU, and it fails to make shadows for
    weights that span several TPU cores.
    """
    average = tf.train.ExponentialMovingAverage(decay)
    average._averages.update({weight.ref(): shadow for weight, shadow in shadows})
    # This is the state that `strategy.extended.update` sets up for each copy, without leaving the replica's graph.
    replica, strategy = values_util.get_current_replica_id_as_int(), tf.distribute.get_strategy()
    distribute_lib._push_per_thread_mode(distribute_lib._CrossReplicaThreadMode(strategy))
    try:
        with distribute_lib.UpdateContext(replica):
            average.apply([weight for weight, _ in shadows])
    finally:
        distribute_lib._pop_per_thread_mode()


def mirrored_strategy(devices: Sequence[str]) -> tf.distribute.MirroredStrategy:
    """Each strategy numbers its group of devices from 1, so two of different sizes would clash in one process."""

    class MirroredStrategy(tf.distribute.MirroredStrategy):
        _collective_key_base = 1000 * len(devices)

    return MirroredStrategy(devices)
