"""Muon (Jordan et al. 2024): each hidden kernel moves along the nearest orthogonal matrix to its momentum."""

import collections
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from ddpm.training.optimizers import Adam, Optimizer, is_kernel

MOMENTUM = 0.95
# The length of an orthogonal update, in units of Adam's rate.
RATE_FACTOR = 5.0
# An odd quintic that, applied five times, takes singular values from 0.002 up to between 0.68 and 1.21.
QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrices: tf.Tensor) -> tf.Tensor:
    """[count, rows, columns] with the same singular vectors and all singular values near 1, by Newton-Schulz."""
    tall = matrices.shape[1] >= matrices.shape[2]
    identity = tf.eye(min(matrices.shape[1:]))
    x = tf.math.l2_normalize(matrices, axis=[1, 2], epsilon=1e-30)
    for _ in range(ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = QUINTIC[0] * identity + gram @ (QUINTIC[1] * identity + QUINTIC[2] * gram)
        x = x @ factor if tall else factor @ x
    return x


class Muon(Optimizer):
    """A convolution's kernel counts as a [window * inputs, outputs] matrix. All other weights take Adam."""

    initial_slots = {"momentum": 0.0}  # noqa: RUF012

    def __init__(self, weights: Mapping[str, tf.Variable], outer_layers: Sequence[str] = ()) -> None:
        # In the outer layers, directions should not all count alike.
        outer = tuple(f"{layer}." for layer in outer_layers)
        hidden = {name: w for name, w in weights.items() if is_kernel(name, w) and not name.startswith(outer)}
        super().__init__(hidden)
        self.weights = weights
        self._adam = Adam({name: weight for name, weight in weights.items() if name not in hidden})
        self.slots |= self._adam.slots
        self._names_by_shape = collections.defaultdict(list)
        for name, weight in hidden.items():
            self._names_by_shape[tuple(weight.shape)].append(name)

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        self._adam.apply({name: gradients[name] for name in self._adam.weights}, rate, step)
        for shape, names in self._names_by_shape.items():
            # Attention's query, key and value kernels are [inputs, heads, channels].
            inputs = 1 if len(shape) == 3 and shape[0] >= shape[2] else len(shape) - 1
            rows, columns = math.prod(shape[:inputs]), math.prod(shape[inputs:])
            directions = tf.stack([self._look_ahead(name, gradients[name]) for name in names])
            updates = orthogonalise(tf.reshape(directions, [len(names), rows, columns]))
            length = rate * (RATE_FACTOR * math.sqrt(max(1, columns / rows)))
            for name, update in zip(names, tf.unstack(tf.reshape(updates, directions.shape)), strict=True):
                tf.raw_ops.ResourceApplyGradientDescent(var=self.weights[name].handle, alpha=length, delta=update)

    def _look_ahead(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        """Nesterov's momentum."""
        slot = self.slots[f"{name}/momentum"]
        momentum = MOMENTUM * slot + gradient
        tf.raw_ops.AssignVariableOp(resource=slot.handle, value=momentum)
        return MOMENTUM * momentum + gradient
