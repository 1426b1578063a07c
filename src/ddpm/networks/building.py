"""From a config and the user's `network` to a built Keras model. Nothing that a config names is ever imported."""

import contextlib
import functools
import inspect
import json
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from ddpm.config import Config
from ddpm.errors import UserError, first_line, option
from ddpm.networks import keras_models, unet
from ddpm.system.memory import Footprint

Network: TypeAlias = keras.Model | Callable[..., keras.Model]
"""A model, its class, or a function that makes it."""


class Architecture(NamedTuple):
    make: Callable[..., keras.Model]
    footprint: Callable[[Config], Footprint]


BUILT_IN = {"unet": Architecture(unet.make, unet.footprint)}


def footprint(config: Config) -> Footprint:
    return BUILT_IN[config.model.network].footprint(config) if config.model.network in BUILT_IN else Footprint()


def registered(name: str, kind: str) -> Callable:
    """The user's network or loss, from Keras's registry."""
    if found := keras.saving.get_registered_object(name):
        return found
    raise UserError(
        f"This needs your own {kind}, {name!r}. In Python, pass it as `{kind}`. Or mark it with "
        "@keras.saving.register_keras_serializable() and import its file first, which the commands' --code flag does."
    )


def name_of(thing: Any) -> str:
    """The name under which Keras's registry has, or would have, a class or function."""
    return keras.saving.get_registered_name(thing if hasattr(thing, "__name__") else type(thing))


def describe(network: Network) -> dict[str, Any]:
    """The settings from which the same network can be built again."""
    make, arguments = network, {}
    if isinstance(network, functools.partial) and not network.args:
        make, arguments = network.func, network.keywords
    elif isinstance(network, keras.Model) and not isinstance(network, keras.Function):
        # The `get_config` that Keras gives a model reports the default arguments, not those that it was made with.
        own = network.get_config() if type(network).get_config is not keras.Model.get_config else {}
        parameters = inspect.signature(network.__init__).parameters.values()
        arguments = {p.name: own.get(p.name, p) for p in parameters if p.kind != p.VAR_KEYWORD and p.name != "name"}
    try:
        stored = {"model.arguments": json.loads(json.dumps(arguments))} if arguments else {}
    except TypeError:
        raise UserError(
            f"The arguments of {name_of(make)} can't be stored: they must be numbers, text or lists, and a model tells "
            f"them only by its own get_config. Give {option.network} a function that makes the model, or "
            "functools.partial(TheClass, width=64)."
        ) from None
    return {"model.network": name_of(make) + " (own)" * (name_of(make) in BUILT_IN), **stored}


def build(config: Config, given: Network | None, x: tf.Tensor, conditions: Mapping[str, Any]) -> keras.Model:
    """A new network for batches like `x`. If `given` is a model that has weights, it starts from those."""
    name, channels = config.model.network, x.shape[-1] * (2 if config.diffusion.learns_variance else 1)
    if name in BUILT_IN:
        if given is not None:
            raise UserError(f"This model's network is ddpm's own {name}. Leave out {option.network}.")
        if config.model.arguments:
            raise UserError("model.arguments is only for your own network. The UNet has settings such as model.width.")
        return BUILT_IN[name].make(config, x.shape[1:], channels)
    make: Any = (
        registered(name, "network") if given is None else type(given) if isinstance(given, keras.Model) else given
    )
    make = make.func if isinstance(make, functools.partial) and not make.args else make  # the config has its arguments
    with _seeded(config.seed), _precision(config.model.precision):
        if isinstance(given, keras.Function):
            network = keras.models.clone_model(given)
        else:
            network = _made(make, {"config": config, "shape": tuple(x.shape[1:]), "out_channels": channels}, config)
        _check_first_call(network, x, conditions, (*x.shape[:-1], channels))
    if isinstance(given, keras.Model) and given.built:
        for own, theirs in zip(network.weights, given.weights, strict=False):
            if own.shape == theirs.shape:
                own.assign(theirs.numpy())
                own.trainable = theirs.trainable
    return network


def _made(make: Callable, offered: Mapping[str, Any], config: Config) -> keras.Model:
    """`make` gets `model.arguments`, and those of the `offered` ones that it asks for by name."""
    function = functools.partial(make.__init__, None) if isinstance(make, type) else make  # type: ignore[misc]
    asked = inspect.signature(function).parameters
    arguments = {name: value for name, value in offered.items() if name in asked} | config.model.arguments
    if problem := _misfit(function, **arguments):
        raise UserError(f"model.arguments don't fit {config.model.network} ({problem}). Correct them.")
    return make(**arguments)


def _check_first_call(network: Any, x: tf.Tensor, conditions: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    """This call also makes the weights."""
    inputs = ["x", "t", *conditions]
    if isinstance(network, keras.Function):
        fits = len(network.inputs) == len(inputs)
    else:
        fits = isinstance(network, keras.Model) and not isinstance(network, keras.Sequential)
        fits = fits and not _misfit(network.call, x, x, **conditions)
    if not fits:
        raise UserError(f"The network must be a keras.Model that takes {', '.join(inputs)}. See docs/extending.md.")
    output = keras_models.call(network, x, tf.zeros([1], tf.int32), conditions)
    if output.shape != shape:
        raise UserError(f"For x of shape {x.shape} the network must return the shape {shape}, not {output.shape}.")


def _misfit(function: Callable, /, *arguments: Any, **keywords: Any) -> str | None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        return first_line(error)
    return None


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras's initializers take their seeds from Python's generator, and users' own code may draw from NumPy's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _precision(precision: str) -> Iterator[None]:
    earlier = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32" if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(earlier)
