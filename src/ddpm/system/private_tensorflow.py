"""Gradients other than the tape's own, without the leak that comes with `tf.custom_gradient`.

That enters every traced call in a global registry, which then keeps the graph and all its weights for good.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops


def with_own_gradient(function: Callable[..., tuple[tf.Tensor, Callable]]) -> Callable[..., tf.Tensor]:
    """As `tf.custom_gradient`, but told only to the tapes that are recording."""

    @functools.wraps(function)
    def taped(*inputs: tf.Tensor) -> tf.Tensor:
        tensors = list(map(tf.convert_to_tensor, inputs))
        with record.stop_recording():
            output, gradient = function(*tensors)
        record.record_operation(function.__name__, [output], tensors, gradient)
        return output

    return taped


@contextlib.contextmanager
def registry_restored() -> Iterator[None]:
    """Around a whole trace, for `tf.recompute_grad` and `all_reduce`, which have custom gradients of their own."""
    registry = ops._gradient_registry._registry
    earlier = set(registry)
    try:
        yield
    finally:
        for name in registry.keys() - earlier:
            if name.startswith("CustomGradient-"):
                del registry[name]


def silu(x: tf.Tensor) -> tf.Tensor:
    """`tf.nn.silu` has a custom gradient."""
    return x * tf.sigmoid(x)
