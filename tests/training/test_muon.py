import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import final_state, normal, tiny_config

import ddpm
from ddpm.training.muon import RATE_FACTOR, Muon, orthogonalise


def by_svd(matrix):
    """Muon's published iteration, as what it does to each singular value."""
    left, values, right = np.linalg.svd(matrix.astype(float) / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@given(rows=st.integers(1, 40), columns=st.integers(1, 40), power=st.integers(-12, 3))
def test_only_the_singular_values_change_at_any_scale(rows, columns, power):
    matrices = normal(2, rows, columns)
    result = orthogonalise(tf.constant(matrices * np.float32(10.0**power)))
    np.testing.assert_allclose(result, [by_svd(matrix) for matrix in matrices], atol=2e-3)


def test_convolutions_take_muon_and_the_outer_layers_adam():
    shapes = {"down.conv1.kernel": (3, 3, 2, 4), "down.conv2.kernel": (3, 3, 2, 4), "down.time.kernel": (2, 8)}
    shapes |= {"conv_in.kernel": (3, 3, 1, 2), "down.conv1.bias": (4,)}
    weights = {name: tf.Variable(tf.ones(shape)) for name, shape in shapes.items()}
    gradients = [
        {n: normal(*shape, seed=9 * step + i) for i, (n, shape) in enumerate(shapes.items())} for step in (0, 1)
    ]
    optimizer = Muon(weights, outer_layers=["conv_in"])
    optimizer.apply(gradients[0], tf.constant(0.01), tf.constant(0))
    for name in ("conv_in.kernel", "down.conv1.bias"):
        np.testing.assert_allclose(weights[name], 1 - 0.01 * np.sign(gradients[0][name]), atol=1e-5)
    optimizer.apply(gradients[1], tf.constant(0.01), tf.constant(1))
    for name, widening in [("down.conv1.kernel", 1), ("down.conv2.kernel", 1), ("down.time.kernel", 2)]:
        first, second = (step[name].reshape(-1, shapes[name][-1]) for step in gradients)
        moved = by_svd(first) + by_svd(1.95 * second + 0.95**2 * first)
        np.testing.assert_allclose(
            weights[name], 1 - 0.01 * RATE_FACTOR * widening * moved.reshape(shapes[name]), atol=1e-4
        )


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalise(tf.zeros([1, 4, 3])).numpy().any()


def test_a_run_resumes_exactly_and_agrees_across_replicas(tiny_data, tmp_path):
    config = tiny_config({"train.optimizer": "muon", "train.learning_rate": 1e-3, "model.dropout": 0, "train.steps": 4})
    one = ddpm.train(config, tmp_path / "unbroken", data=tiny_data)
    ddpm.train(config, tmp_path / "resumed", data=tiny_data, overrides={"train.steps": 2})
    ddpm.train(config, tmp_path / "resumed", data=tiny_data)
    np.testing.assert_equal(final_state(tmp_path / "resumed"), final_state(tmp_path / "unbroken"))
    two = ddpm.train(config, tmp_path / "two", data=tiny_data, strategy=ddpm.strategy(cpu_replicas=2))
    x = normal(2, 8, 8, 3)
    np.testing.assert_allclose(two.unet(x, [1, 500]), one.unet(x, [1, 500]), atol=2e-3)
