import numpy as np
import scipy.stats
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ddpm.system.randomness import Purpose, key, normal, philox, random_bits


def draw(seed=0, purpose=Purpose.TRAINING_NOISE, step=0, examples=(0,)):
    return normal(key(seed, purpose, step, tf.constant(examples)), [20_000])


def test_draws_are_normal_and_independent_in_every_part_of_the_key():
    draws = np.concatenate([draw(), draw(seed=1), draw(purpose=Purpose.FLIP), draw(step=1), draw(examples=[1])])
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.03


def test_an_example_draws_the_same_in_any_batch_and_under_xla():
    np.testing.assert_array_equal(draw(examples=[3, 4, 5])[1], draw(examples=[4])[0])
    np.testing.assert_allclose(tf.function(draw, jit_compile=True, autograph=False)(), draw(), rtol=1e-5, atol=1e-5)


@given(
    st.lists(st.tuples(st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1)), min_size=1, max_size=3), st.integers(1, 9)
)
def test_our_philox_is_tensorflows(keys, blocks):
    expected = [random_bits(tf.constant(one, tf.int64), [4 * blocks]).numpy().view(np.uint32) for one in keys]
    np.testing.assert_array_equal(philox(tf.constant(keys, tf.int64), blocks), expected)
