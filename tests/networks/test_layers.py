"""The fast layers against their plain definitions, gradients included."""

import keras
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, normal

from ddpm.networks.kernels import winograd
from ddpm.networks.layers import GroupNorm, Upsample


def assert_same_function(fast, plain, inputs, weights=(), relative=2e-5):
    inputs = [tf.Variable(value) for value in inputs]
    results = []
    for function in (fast, plain):
        with tf.GradientTape() as tape:
            y = function(*map(tf.convert_to_tensor, inputs))
        results.append([y, *tape.gradient(y, [*inputs, *weights], tf.constant(normal(*y.shape, seed=9)))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected.numpy(), relative)


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 40), st.integers(1, 40))
def test_winograd_is_a_convolution(batch, rows, columns, inputs, outputs):
    values = normal(batch, 4 * rows, 4 * columns, inputs), normal(3, 3, inputs, outputs, seed=1)
    assert_same_function(winograd.convolve, lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"), values)


def test_winograd_is_left_to_the_cpu():
    chosen = []

    def probe(x):
        chosen.append(winograd.pays_off(x, tf.zeros([3, 3, 128, 128])))

    for jit_compile in (False, True):
        tf.function(probe, jit_compile=jit_compile).get_concrete_function(tf.zeros([16, 32, 32, 128]))
    assert chosen == [True, False]


def test_upsampling_is_nearest_neighbour_then_convolution():
    layer = Upsample("up", 5, 5, seed=0)
    layer.bias.assign(normal(5))

    def plain(x):
        return tf.nn.conv2d(tf.repeat(tf.repeat(x, 2, 1), 2, 2), layer.kernel, 1, "SAME") + layer.bias

    assert_same_function(layer, plain, [normal(2, 3, 4, 5)], [layer.kernel.value, layer.bias.value])


@pytest.mark.parametrize("silu", [False, True])
def test_group_norm_is_keras_s(silu):
    layer = GroupNorm("norm", 12, 3, 1e-6, silu)
    layer.set_weights([normal(12, seed=1), normal(12, seed=2)])
    standardise = keras.layers.GroupNormalization(3, epsilon=1e-6, center=False, scale=False)

    def plain(x, shift):
        y = standardise(x + shift[:, None, None]) * layer.scale + layer.bias
        return tf.nn.silu(y) if silu else y

    inputs = 2 * normal(2, 5, 3, 12) + 1, normal(2, 12, seed=3)
    assert_same_function(layer, plain, inputs, [layer.scale.value, layer.bias.value])


def test_group_norm_keeps_its_precision_far_from_zero():
    layer, x = GroupNorm("norm", 8, 2, 1e-6), normal(2, 16, 16, 8)
    assert_close(layer(x + 1000), layer(x).numpy(), 1e-3)
