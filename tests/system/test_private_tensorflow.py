"""If one of these fails, a private part of TensorFlow has changed: mend system/private_tensorflow.py."""

import re

import numpy as np
import tensorflow as tf
from support import ROOT
from tensorflow.python.framework import ops

import ddpm
from ddpm.system import distribute, private_tensorflow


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
    with (strategy := ddpm.strategy(cpu_replicas=2)).scope():
        weight, shadow = tf.Variable(1.0), tf.Variable(0.0)
    move = distribute.traced(lambda decay: private_tensorflow.move_averages(decay, [(weight, shadow)]), True)
    distribute.on_replicas(strategy, lambda decays: move(decays[0]))(
        distribute.shard(strategy, tf.constant([0.75, 0.5]))
    )
    np.testing.assert_allclose(strategy.experimental_local_results(shadow), [0.25, 0.5])  # each moved only its own


def test_strategies_of_different_sizes_still_work_side_by_side():
    for count in (2, 4):
        strategy = ddpm.strategy(cpu_replicas=count)
        total = distribute.on_replicas(strategy, lambda: tf.distribute.get_replica_context().all_reduce("SUM", 1.0))()
        assert strategy.experimental_local_results(total)[0] == count


def test_no_other_module_reaches_into_tensorflow():
    private = re.compile(r"tensorflow\.python|keras\.src|__internal__|unittest")
    assert [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())] == [
        "private_tensorflow.py"
    ]
