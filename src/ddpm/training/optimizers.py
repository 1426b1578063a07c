"""The paper's optimizers, as one fused kernel a weight.

Keras's optimizers sum gradients across replicas themselves and clip before that sum. These take the finished
gradient, and each replica applies the same update to its own copy.
"""

import abc
from collections.abc import Mapping, Sequence

import tensorflow as tf

EPSILON = 1e-8


def is_kernel(name: str, weight: tf.Variable) -> bool:
    return name.endswith("kernel") and len(weight.shape) > 1


class Optimizer(abc.ABC):
    """Make it in the strategy's scope."""

    initial_slots: Mapping[str, float]

    def __init__(self, weights: Mapping[str, tf.Variable], outer_layers: Sequence[str] = ()) -> None:
        """The `outer_layers` map to or from pixels, which an optimizer may treat differently."""
        self.weights = weights
        self.slots = {
            f"{name}/{slot}": tf.Variable(tf.fill(weight.shape, value), trainable=False)
            for name, weight in weights.items()
            for slot, value in self.initial_slots.items()
        }

    @abc.abstractmethod
    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        """`step` counts from 0."""

    def decay_kernels(self, share: tf.Tensor) -> None:
        """Decoupled weight decay (Loshchilov and Hutter 2019). Biases and normalisation's scales are spared."""
        for weight in (weight for name, weight in self.weights.items() if is_kernel(name, weight)):
            tf.raw_ops.AssignVariableOp(resource=weight.handle, value=(1 - share) * weight)

    def _handles(self, name: str) -> dict[str, tf.Tensor]:
        slots = {slot: self.slots[f"{name}/{slot}"].handle for slot in self.initial_slots}
        return {"var": self.weights[name].handle, **slots}


class Adam(Optimizer):
    initial_slots = {"m": 0.0, "v": 0.0}  # noqa: RUF012

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        beta1, beta2, epsilon = tf.constant(0.9), tf.constant(0.999), tf.constant(EPSILON)
        count = tf.cast(step + 1, tf.float32)
        shared = {"beta1_power": beta1**count, "beta2_power": beta2**count, "beta1": beta1, "beta2": beta2}
        for name, gradient in gradients.items():
            tf.raw_ops.ResourceApplyAdam(**self._handles(name), **shared, lr=rate, epsilon=epsilon, grad=gradient)


class RMSProp(Optimizer):
    initial_slots = {"ms": 1.0, "mom": 0.0}  # noqa: RUF012

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        shared = {"rho": tf.constant(0.95), "momentum": tf.constant(0.9), "epsilon": tf.constant(EPSILON)}
        for name, gradient in gradients.items():
            tf.raw_ops.ResourceApplyRMSProp(**self._handles(name), **shared, lr=rate, grad=gradient)
