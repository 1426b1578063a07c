import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, random_images, random_model, reference, shared, tiny_config

import ddpm
from ddpm.data.codec import from_pixels
from ddpm.formats import loading
from ddpm.system import distribute
from ddpm.training.objectives import Batch
from ddpm.training.optimizers import RMSProp
from ddpm.training.step import TrainStep


def updater(step):
    return distribute.on_replicas(
        step.strategy,
        lambda x0, t, eps, at: step.update(Batch(x0, t, eps, {}, tf.zeros([t.shape[0], 2], tf.int64)), at),
    )


def snapshot(step):
    return {(group, name): value.numpy() for group, values in step.state.items() for name, value in values.items()}


def test_five_steps_are_the_authors():
    expected, network = reference("train_steps"), reference("unet")
    stored = loading.read(shared("reference/tf1/checkpoint"), "raw", image_size=16)
    settings = {"train.learning_rate": 1e-3, "train.warmup_steps": 2, "train.batch_size": 4}
    stored.config = ddpm.load_config(stored.config, settings)
    step = TrainStep(loading.build(stored, ddpm.strategy()))
    update = updater(step)
    for index in range(5):
        batch = from_pixels(expected["images"][index]), expected["t"][index], expected["noise"][index]
        totals = update(*batch, tf.constant(index, tf.int64))
        assert float(totals.loss) == pytest.approx(expected["loss"][index], rel=1e-3)
        assert float(totals.gradient_norm) == pytest.approx(expected["gnorm"][index], rel=1e-3)
        assert float(step.learning_rate(index)) == pytest.approx(expected["lr"][index])
        assert step.parameter_norm() == pytest.approx(expected["pnorm_after"][index], rel=1e-5)
    assert_close(step.model.unet(network["x"], network["t"]), expected["out_after"], 1e-3)


def test_rmsprop_follows_its_formula():
    weight, gradient = tf.Variable(normal(4)), normal(4, seed=1)
    optimizer, expected, mean_square, momentum = RMSProp({"w": weight}), normal(4), 1, 0
    for index in range(3):
        optimizer.apply({"w": tf.constant(gradient)}, tf.constant(0.1), tf.constant(index))
        mean_square = 0.95 * mean_square + 0.05 * gradient**2
        momentum = 0.9 * momentum + 0.1 * gradient / np.sqrt(mean_square + 1e-8)
        expected = expected - momentum
    np.testing.assert_allclose(weight, expected, rtol=1e-5)


def test_the_average_ramps_up_and_a_bad_gradient_changes_nothing():
    step = TrainStep(random_model(tiny_config({"train.ema_decay": 0.99})))
    update, x0, t = updater(step), normal(8, 8, 8, 3), np.arange(8)
    for index, decay in [(0, 0.1), (90, 0.91), (10_000, 0.99)]:
        before = step.averages["conv_in.bias"].numpy()
        update(x0, t, normal(8, 8, 8, 3, seed=1), tf.constant(index, tf.int64))
        expected = decay * before + (1 - decay) * step.weights["conv_in.bias"]
        np.testing.assert_allclose(step.averages["conv_in.bias"], expected, atol=1e-7)
    before = snapshot(step)
    assert not update(x0, t, x0 * np.nan, tf.constant(3, tf.int64)).applied
    np.testing.assert_equal(snapshot(step), before)


def test_replicas_draw_different_noise_and_dropout():
    strategy = ddpm.strategy(cpu_replicas=2)
    step = TrainStep(random_model(tiny_config({"model.dropout": 0.5}), strategy))
    images, same = tf.constant(random_images(4)), tf.constant(normal(1, 8, 8, 3))

    def probe():
        batch = step.draw(images, {}, 7)
        return batch.eps, batch.t, step.model.unet(same, [1], batch.dropout_keys[0])

    for first, second in zip(
        *strategy.experimental_local_results(distribute.on_replicas(strategy, probe)()), strict=True
    ):
        assert np.mean(first.numpy() != second.numpy()) > 0.9


def test_timesteps_are_uniform_and_half_the_images_are_mirrored():
    step, images = TrainStep(random_model(tiny_config({"diffusion.timesteps": 4}))), random_images(2000)
    batch = step.strategy.run(lambda: step.draw(tf.constant(images), {}, 0))
    np.testing.assert_allclose(np.bincount(batch.t), [500] * 4, atol=60)
    mirrored = (batch.x0 == from_pixels(images[:, :, ::-1])).numpy().all(axis=(1, 2, 3))
    assert mirrored.mean() == pytest.approx(0.5, abs=0.04)
    np.testing.assert_array_equal(batch.x0[~mirrored], from_pixels(images[~mirrored]))


def test_noise_levels_are_log_normal_and_some_labels_are_dropped():
    settings = {"train.log_sigma": [0.3, 1.2], "diffusion.schedule": "cosine", "train.label_dropout": 0.25}
    step = TrainStep(random_model(tiny_config(settings | {"model.conditional": True, "model.classes": ["a", "b"]})))
    batch = step.strategy.run(
        lambda: step.draw(tf.constant(random_images(2000)), {"labels": tf.ones([2000], tf.int32)}, 0)
    )
    log_sigma = -step.model.schedule.log_snr[batch.t] / 2
    assert (log_sigma.mean(), log_sigma.std()) == pytest.approx((0.3, 1.2), abs=0.07)
    np.testing.assert_allclose(np.bincount(batch.conditions["labels"] + 1), [500, 0, 1500], atol=60)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("none", [0.5, 1, 1, 1]), ("linear", [0.5, 1, 0.75, 0.01]), ("cosine", [0.5, 1, 0.85355, 0.00025])],
)
def test_the_rate_warms_up_and_decays(decay, expected):
    settings = {"train.learning_rate": 1, "train.warmup_steps": 10, "train.steps": 110}
    step = TrainStep(random_model(tiny_config(settings | {"train.learning_rate_decay": decay})))
    assert [float(step.learning_rate(at)) for at in (5, 10, 35, 109)] == pytest.approx(expected, abs=1e-5)


def test_weight_decay_is_decoupled_and_spares_all_but_kernels():
    steps = [TrainStep(random_model(tiny_config({"train.weight_decay": decay}))) for decay in (0, 3)]
    before = {name: weight.numpy() for name, weight in steps[0].weights.items()}
    for step in steps:
        updater(step)(normal(8, 8, 8, 3), np.arange(8), normal(8, 8, 8, 3, seed=1), tf.constant(0, tf.int64))
    for name, start in before.items():
        shrunk = 1e-2 * 3 * start * name.endswith(".kernel")
        np.testing.assert_allclose(steps[0].weights[name] - steps[1].weights[name], shrunk, atol=1e-6)
