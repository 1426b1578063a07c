"""Using any `keras.Model` as the network: calling it, naming its weights, and taking charge of its hidden state."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from ddpm.system import randomness


def call(
    network: keras.Model,
    x: tf.Tensor,
    t: tf.Tensor,
    conditions: Mapping[str, Any],
    dropout_key: tf.Tensor | None = None,
) -> tf.Tensor:
    """It is in training mode if there is a `dropout_key`. A network that draws its own masks is given that key."""
    training = dropout_key is not None
    if isinstance(network, keras.Function):  # made with the functional API
        output = network([x, t, *conditions.values()], training=training)
    elif "dropout_key" in inspect.signature(type(network).call).parameters:
        output = network(x, t, dropout_key=dropout_key, **conditions)
    else:
        output = network(x, t, training=training, **conditions)
    return tf.cast(output, tf.float32)


def named_weights(network: keras.Model) -> dict[str, tf.Variable]:
    return {name: variable.value for name, variable in named_variables(network).items()}


def named_variables(network: keras.Model) -> dict[str, keras.Variable]:
    """Every weight under a name that is the same in every process, such as `blocks.0.attention.query_dense.kernel`.

    Keras's own names depend on how many layers the process has made, so these follow the attributes instead.
    """
    if getattr(network, "names_its_weights", False):
        return {weight.name: weight for weight in network.weights}
    names: dict[int, str] = {}
    _find_names(network, "", names)
    return {names.get(id(weight), f"weight.{place}"): weight for place, weight in enumerate(network.weights)}


def _find_names(value: Any, path: str, names: dict[int, str]) -> None:
    if isinstance(value, keras.Layer | keras.Variable):
        if id(value) in names:
            return
        names[id(value)] = path if path not in names.values() else f"{path}_{len(names)}"
    if isinstance(value, keras.Function | keras.Sequential):
        children: Any = enumerate(value.layers)
    elif isinstance(value, keras.Layer):
        # A private list is Keras's or TensorFlow's bookkeeping, which holds the same layers again.
        attributes = sorted(vars(value).items(), key=lambda pair: pair[0].startswith("_"))
        kept = (keras.Layer, keras.Variable)
        children = [(name.lstrip("_"), item) for name, item in attributes if name[0] != "_" or isinstance(item, kept)]
    else:
        children = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
    for name, child in children:
        _find_names(child, f"{path}.{name}" if path else str(name), names)


@contextlib.contextmanager
def stateless(networks: Sequence[keras.Model], key: tf.Tensor) -> Iterator[keras.StatelessScope]:
    """Inside, layers draw their random numbers from `key`, and updates such as BatchNormalization's are only noted.

    Left alone, Keras's Dropout would give every replica the same mask, and a resumed run other masks than before.
    """
    variables = [variable for network in networks for variable in network.variables]
    seeds = [variable for variable in variables if variable.name == "seed_generator_state"]
    values = [
        (seed, tf.cast(randomness.random_bits(key, [2], place) // 4 + 2**29, seed.dtype))
        for place, seed in enumerate(seeds)
    ]
    values += [(variable, variable) for variable in variables if variable.regularizer]  # Keras looks for these here
    with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
        yield scope
