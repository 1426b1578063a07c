"""If one of these fails, a private part of TensorFlow has changed: mend system/private_tensorflow.py."""

import re

import numpy as np
import tensorflow as tf
from support import ROOT
from tensorflow.python.framework import ops

from ddpm.system import private_tensorflow


def test_a_tape_still_takes_a_recorded_gradient():
    x = tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = private_tensorflow.with_own_gradient(lambda x: (2 * x, lambda dy: [7 * dy]))(x)
    assert (y, tape.gradient(y, x)) == (6, 7)


def test_custom_gradients_are_still_registered_where_we_remove_them():
    before = set(ops._gradient_registry.list())
    with private_tensorflow.forgetting_custom_gradients():
        tf.function(lambda x: tf.nn.silu(x)).get_concrete_function(tf.zeros(2))
        assert set(ops._gradient_registry.list()) > before
    assert set(ops._gradient_registry.list()) == before


def test_xla_can_still_be_detected():
    probe = lambda: tf.constant(private_tensorflow.is_under_xla())  # noqa: E731
    assert [bool(tf.function(probe, jit_compile=jit, autograph=False)()) for jit in (False, True)] == [False, True]


def test_the_retracing_warning_still_has_its_switch():
    assert tf.function(lambda: 0)._omit_frequent_tracing_warning is False


def test_the_moving_average_still_uses_the_shadows_that_it_is_given():
    weight, shadow = tf.Variable(1.0), tf.Variable(0.0)
    private_tensorflow.moving_average(tf.Variable(0.75), [(weight, shadow)]).apply([weight])
    np.testing.assert_allclose(shadow, 0.25)


def test_no_other_module_reaches_into_tensorflow():
    private = re.compile(r"tensorflow\.python|keras\.src|__internal__|unittest")
    assert [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())] == [
        "private_tensorflow.py"
    ]
