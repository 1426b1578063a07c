"""What can be checked of accelerators without one: tracing under the real TPUStrategy, and XLA on the CPU."""

import gc
import shutil

import numpy as np
import pytest
import tensorflow as tf
from support import Stateful, example, final_state, normal, tiny_config, tpu_strategy_without_hardware
from tensorflow.python.tpu import tpu_replication

import ddpm
from ddpm.config.reading import PRESETS
from ddpm.data.augmentation import augment
from ddpm.data.codec import codec_for
from ddpm.evaluation.embedding import Embedder, load_network
from ddpm.evaluation.likelihood import Likelihood
from ddpm.formats import checkpoints
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Row, executor_for, rows
from ddpm.system import distribute
from ddpm.system.randomness import key
from ddpm.training.step import TrainStep
from ddpm.training.trainer import Trainer

SMALL = {"model.width": 8, "model.blocks": 1, "data.image_size": 32, "train.batch_size": 4}


def distinct_presets(overrides=()):
    """Presets that differ only in their data or length have the same graphs."""
    configs = {path.stem: ddpm.load_config(path, overrides) for path in sorted(PRESETS.glob("*.yaml"))}
    return list(
        {
            (c.model, c.diffusion, c.data.shape, c.train.optimizer, c.train.batch_size): name
            for name, c in configs.items()
        }.values()
    )


def replicated_operations(graph, inside=False):
    for operation in graph.get_operations():
        replicated = inside or "_tpu_replicate" in operation.node_def.attr
        if replicated:
            yield operation
        if operation.type.endswith("While"):
            yield from replicated_operations(graph._get_function(operation.get_attr("body").name).graph, replicated)


def trace_everything(config, strategy, features, network=None):
    """The replicated operations of the train, sample, bits/dim and feature steps."""
    with strategy.scope():
        model = DiffusionModel(config, network)
    shape, zero = (config.train.batch_size, *config.data.shape), tf.constant(0, tf.int64)
    batch = tf.zeros(shape, tf.uint8), tf.zeros(shape), tf.zeros(shape[:1], tf.int64), tf.zeros(shape[:1], tf.int32)
    images, x, examples, t, past = distribute.shard(strategy, (*batch, tf.zeros([shape[0], 1, *shape[1:]])))
    table = Row(*map(tf.constant, rows(make_plan(model, "ancestral"))))
    conditional = config.model.conditional
    batches = iter(tf.data.Dataset.from_tensors((batch[0], {"labels": batch[3]} if conditional else {})))
    told = {"labels": t} if conditional else {}
    inputs = {"conditions": told, "noise": (zero, examples)} | (
        {"guidance": tf.constant(2.0), "known": x} if conditional else {}
    )
    traces = {
        "train": TrainStep(model).run.get_concrete_function(batches, zero, zero),
        "sample": executor_for(model).advance.get_concrete_function(table, tf.constant(9), x, past, inputs),
        "bound": Likelihood(model).bound_step.get_concrete_function(images, examples, t, told, zero, zero),
        "features": Embedder(load_network(str(features), strategy), strategy, model.codec).step.get_concrete_function(
            images
        ),
    }
    return {name: list(replicated_operations(trace.graph)) for name, trace in traces.items()}, model


def assert_static(steps):
    for name, operations in steps.items():
        assert len(operations) > 10, name
        floats = [y for operation in operations for y in operation.outputs if y.dtype.is_floating]
        assert not [y for y in floats if not y.shape.is_fully_defined()], name


@pytest.mark.parametrize("cores_per_replica", [1, 4])
def test_every_step_traces_under_tpu_strategy(small_inception, cores_per_replica, monkeypatch):
    # With no hardware the variables lie on the CPU, where a device assignment would not find them.
    monkeypatch.setattr(tpu_replication, "_enclosing_tpu_device_assignment", lambda: None)
    strategy = tpu_strategy_without_hardware(8, cores_per_replica)
    settings = {"model.multipliers": [1, 2], "model.precision": "bfloat16", "model.recompute": True}
    recipe = {"train.optimizer": "muon", "train.weight_decay": 0.1, "train.log_sigma": [0, 1]}
    config = tiny_config(settings | recipe | {"model.conditional": True, "model.classes": ["a", "b"]})
    steps, model = trace_everything(config, strategy, small_inception)
    assert_static(steps)
    kinds = [operation.type for operation in steps["train"]]
    assert strategy.num_replicas_in_sync == 8 // cores_per_replica
    assert kinds.count("CrossReplicaSum") == len(model.weights) + 1  # the gradients and the loss, not the average
    for name in ("train", "sample"):
        assert any(operation.type == "XlaSharding" for operation in steps[name]) == (cores_per_replica > 1)


@pytest.mark.parametrize("network", [example("own_network").Transformer, Stateful])
def test_networks_of_stock_layers_trace_under_tpu_strategy(small_inception, network):
    arguments = {"depth": 1, "width": 8} if network is not Stateful else {}
    settings = {"model.network": "own", "model.arguments": arguments, "model.conditional": network is Stateful}
    config = tiny_config(settings | {"train.optimizer": "muon"})
    assert_static(trace_everything(config, tpu_strategy_without_hardware(2), small_inception, network)[0])


@pytest.mark.parametrize("values", [{"data.range": [-1000, 2000]}, {"data.levels": [0, 5, 6]}])
def test_the_codecs_and_augmentations_compile(values):
    data = tiny_config(values | {"data.dtype": "int16", "data.flip_vertical": True, "data.quarter_turns": True}).data

    def prepared(images):
        return augment(data, codec_for(data).encode(images), lambda purpose: key(0, purpose, 0, tf.range(9)))

    images = tf.constant(6 * normal(9, 8, 8, 3))
    np.testing.assert_allclose(distribute.traced(prepared, jit_compile=True)(images), prepared(images), atol=1e-6)


def test_weights_that_span_cores_are_saved_and_restored(tiny_run, tiny_data, tmp_path):
    workdir = str(shutil.copytree(tiny_run, tmp_path / "run"))
    config = ddpm.load(tiny_run).config
    with tpu_strategy_without_hardware(8, 2).scope():
        model = DiffusionModel(config)
    trainer = Trainer(TrainStep(model), ddpm.prepare(tiny_data), workdir)
    checkpoints.write(checkpoints.step_path(workdir, 7), 7, trainer.config, trainer.train_step.state, {})
    np.testing.assert_equal(final_state(workdir), final_state(tiny_run))
    assert trainer.averaged_model().digest() == ddpm.load(tiny_run).digest()


def test_cores_that_do_not_fit_the_mesh():
    with pytest.raises(ddpm.UserError, match="power of two"):
        tpu_strategy_without_hardware(8, 3)


@pytest.mark.slow
@pytest.mark.parametrize("preset", distinct_presets())
def test_every_preset_traces_at_full_size(preset, small_inception):
    gc.collect()
    config = ddpm.load_config(preset)
    features = "dinov2" if config.evaluate.features == "dinov2" else small_inception
    assert_static(trace_everything(config, tpu_strategy_without_hardware(2), features)[0])


@pytest.mark.slow
@pytest.mark.parametrize("preset", distinct_presets(SMALL))
def test_every_preset_compiles_under_xla_at_small_size(preset, tiny_data, small_inception, tmp_path, monkeypatch):
    """Down the path that a GPU takes, and with the results of the uncompiled one."""
    small = SMALL | {"train.steps": 2, "train.fine_tune": False}
    config = ddpm.load_config(
        preset,
        small | {"train.warmup_steps": 0, "train.sample_every": 0, "evaluate.every": 0, "data.validation_split": None},
    )
    np.savez(tmp_path / "labelled.npz", np.load(tiny_data), np.arange(21) % 3)
    options = {"features": "dinov2" if preset == "quickstart" else small_inception, "num": 4, "steps": 2}
    results = []
    for kind in ("CPU", "GPU"):
        monkeypatch.setattr(distribute, "device_kind", lambda _, kind=kind: kind)
        monkeypatch.setenv("DDPM_CACHE", str(tmp_path / kind / "cache"))
        model = ddpm.train(config, tmp_path / kind, data=tmp_path / "labelled.npz")
        results.append(ddpm.evaluate(model, "fid,bpd", **options))
    for name in ("fid", "bpd"):
        assert results[1][name] == pytest.approx(results[0][name], rel=0.01)
    plain, compiled = (final_state(tmp_path / kind)["raw"]["conv_out.bias"] for kind in ("CPU", "GPU"))
    np.testing.assert_allclose(compiled, plain, rtol=0.01)
