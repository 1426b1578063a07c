"""Any Keras model gets what the UNet gets."""

import functools
import random
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, Stateful, assert_close, example, final_state, normal, random_model, tiny_config

import ddpm
from ddpm.cli.main import run
from ddpm.diffusion.process import add_noise
from ddpm.model import DiffusionModel
from ddpm.networks import building, keras_models
from ddpm.system import distribute
from ddpm.training.step import TrainStep

SETTINGS = {"train.optimizer": "muon", "train.weight_decay": 0.1, "train.checkpoint_secs": 0, "train.summary_every": 2}
X, T = normal(2, 8, 8, 3), np.array([3, 700])


def functional(shape):
    x, t = keras.Input(shape), keras.Input((), dtype="int32")
    time = keras.layers.Reshape((1, 1, 3))(keras.layers.Embedding(1000, 3)(t))
    return keras.Model([x, t], keras.layers.Dense(3)(keras.layers.Dense(3)(x) + time))


def own_model(network, overrides=None, strategy=None):
    return random_model(tiny_config(building.describe(network) | (overrides or {})), strategy, network)


@pytest.fixture(scope="module")
def own_run(tiny_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("own")
    ddpm.train(tiny_config(SETTINGS), workdir, data=tiny_data, network=functools.partial(Stateful, width=5, sizes=(1,)))
    return workdir


def test_every_weight_has_its_own_name_which_no_other_layer_changes():
    norm = [f"norm.{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")]
    expected = {"first.kernel", "first.bias", *norm, "told.time.embeddings", "told.label.embeddings", "unused"}
    assert own_model(Stateful).named_weights().keys() == expected | {"last.kernel", "last.bias"}
    for network in (functional, example("own_network").Transformer):
        first, second = own_model(network), own_model(network)
        assert len(first.named_weights()) == len(first.weights) and first.digest() == second.digest()
    assert "blocks.2.attention.query_dense.kernel" in first.named_weights()


def test_the_seed_alone_decides_the_first_weights():
    state = random.getstate()
    first, again, other = (own_model(functional, {"seed": seed}).get_weights()[0] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).all() and random.getstate() == state


def test_a_model_that_tells_its_arguments_is_built_again_with_them():
    class Telling(Stateful):
        def get_config(self):
            return {"width": self.first.filters, "rate": self.dropout.rate, "sizes": self.first.kernel_size}

    assert own_model(Telling(width=5)).config.model.arguments == {"width": 5, "rate": 0.5, "sizes": [3, 3]}


def test_a_model_that_has_weights_starts_from_them_and_frozen_ones_stay():
    given = functional((8, 8, 3))
    given.layers[-1].trainable = False
    with ddpm.strategy().scope():
        model = DiffusionModel(tiny_config(building.describe(given)), given)
    np.testing.assert_equal(model.get_weights(), given.get_weights())
    assert len(TrainStep(model).learners["model"].optimizer.weights) == len(given.weights) - 2


def test_a_run_resumes_exactly_with_dropout_and_moving_statistics(own_run, tiny_data, tmp_path):
    workdir = shutil.copytree(own_run, tmp_path / "run")
    for step in (4, 6):
        shutil.rmtree(workdir / "checkpoints" / f"step-{step:08d}")
    with pytest.raises(ddpm.UserError, match=r"model\.network was Stateful, is now unet"):
        ddpm.train(tiny_config(SETTINGS), workdir, data=tiny_data)
    ddpm.train(tiny_config(SETTINGS), workdir, data=tiny_data, network=functools.partial(Stateful, width=5, sizes=(1,)))
    np.testing.assert_equal(final_state(workdir), final_state(own_run))
    assert "loss/regularisation" in (workdir / "scalars.csv").read_text()


def test_replicas_and_steps_draw_other_masks_and_share_their_statistics():
    strategy = ddpm.strategy(cpu_replicas=2)
    step = TrainStep(model := own_model(Stateful, {"data.flip": False, "train.batch_size": 4}, strategy))
    before = {name: weight.numpy() for name, weight in model.named_weights().items()}

    def probe(images, at):
        batch = step.draw(images, {}, at)
        with keras_models.stateless([model.network], batch.dropout_keys[0]):
            mask = model.network.dropout(tf.ones([1000]), training=True)
        step.update(batch, at)
        return mask, add_noise(model.schedule, batch.x0, batch.t, batch.eps)

    call, images = distribute.on_replicas(strategy, probe), distribute.shard(strategy, tf.zeros([4, 8, 8, 3], tf.uint8))
    (first, x1), (second, x2) = strategy.experimental_local_results(call(images, tf.constant(0, tf.int64)))
    mean = (tf.nn.conv2d(tf.concat([x1, x2], 0), before["first.kernel"], 1, "SAME") + before["first.bias"]).numpy()
    for copy in strategy.experimental_local_results(model.named_weights()["norm.moving_mean"]):
        assert_close(copy, (before["norm.moving_mean"] + mean.mean(axis=(0, 1, 2))) / 2, 1e-4)
    later = strategy.experimental_local_results(call(images, tf.constant(1, tf.int64)))[0][0]
    assert [np.mean(first != other) for other in (second, later)] == pytest.approx([0.5, 0.5], abs=0.06)


def test_a_transformer_agrees_on_one_and_four_replicas(tiny_data, tmp_path):
    config = tiny_config({"model.arguments": {"depth": 1, "width": 8}, "model.network": "examples>Transformer"})
    example("own_network")
    one, four = (
        ddpm.train(config, tmp_path / str(count), data=tiny_data, strategy=ddpm.strategy(cpu_replicas=count))
        for count in (1, 4)
    )
    assert_close(four.network(X, T), one.network(X, T).numpy(), 1e-3)
    assert np.abs(one.network(X, T)).mean() > 0.01
    arguments = f"--ckpt={tmp_path}/1 --code={ROOT}/examples/own_network.py --steps=2 --out={tmp_path}/a.npz"
    assert run(["sample", *arguments.split()]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], ddpm.sample(one, steps=2))


def test_it_is_sampled_scored_and_exported(own_run, tmp_path):
    model = ddpm.load(own_run, network=Stateful)
    assert (model.network.first.filters, model.network.first.kernel_size) == (5, (1, 1))
    images = ddpm.sample(model, 3, "ddim", 2, seed=7)
    assert 0 < ddpm.evaluate(model, "loss")["loss"] < 5
    ddpm.export(model, tmp_path / "ours")
    assert ddpm.load(tmp_path / "ours", network=Stateful).digest() == model.digest()
    ddpm.export(model, tmp_path / "served", "saved_model", sampler="ddim", steps=2)
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.sample(7, 3), images.astype(int), atol=1)
    with pytest.raises(ddpm.UserError, match="your own network"):
        ddpm.export(model, tmp_path / "pipeline", "diffusers")


def test_classes_guide_it_and_bfloat16_reaches_its_layers():
    model = own_model(Stateful, {"model.conditional": True, "model.classes": ["a", "b"], "model.precision": "bfloat16"})
    assert model.network.first.compute_dtype == "bfloat16" and keras.config.dtype_policy().name == "float32"
    np.testing.assert_array_equal(model(X, T).x0, model(X, T, labels=np.array([-1, -1])).x0)
    plain, guided = (ddpm.sample(model, 2, "ddim", 2, guidance=guidance) for guidance in (1, 5))
    assert (plain != guided).any()


def test_loading_never_imports_what_a_checkpoint_names(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("planted.Network", "planted>Network"):
        ddpm.export(own_model(Stateful, {"model.network": name}), tmp_path / "model", overwrite=True)
        with pytest.raises(ddpm.UserError, match=f"needs your own network, {name!r}"):
            ddpm.load(tmp_path / "model")
    assert "planted" not in sys.modules


class OnlyX(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        (OnlyX, {}, "takes x, t"),
        (lambda: "a model", {}, "must be a keras.Model"),
        (functional, {"model.conditional": True}, "takes x, t, labels"),
        (functional, {"model.arguments": {"depth": 2}}, "don't fit"),
        (Stateful, {"data.channels": 1}, r"must return the shape \(1, 8, 8, 1\)"),
        (functools.partial(Stateful, width=np.ones(2)), {}, "a function that makes the model"),
        (Stateful(width=5), {}, "only by its own get_config"),
    ],
)
def test_mistakes_are_named(network, settings, message):
    with pytest.raises(ddpm.UserError, match=message):
        own_model(network, settings)


def test_fit_points_to_train(tiny_run):
    model = ddpm.load(tiny_run)
    for call in (lambda: model.compile("adam"), lambda: model.fit(X, X)):
        with pytest.raises(ddpm.UserError, match=r"ddpm\.train"):
            call()


def test_arguments_go_to_ones_own_network_and_never_to_the_unet(tiny_data, tmp_path):
    settings = {"model.arguments": {"width": 6}, "train.steps": 1}
    assert (
        ddpm.train(tiny_config(settings), tmp_path / "a", data=tiny_data, network=Stateful).network.first.filters == 6
    )
    with pytest.raises(ddpm.UserError, match="only for your own network"):
        ddpm.train(tiny_config(settings), tmp_path / "b", data=tiny_data)
