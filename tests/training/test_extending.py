"""One's own loss, objective and callbacks. A small network keeps their traces quick."""

import csv
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import random_model, tiny_config

import ddpm
from ddpm.formats import checkpoints
from ddpm.training.objectives import Denoising, Group
from ddpm.training.step import TrainStep
from ddpm.training.trainer import Trainer


class Constant(keras.Model):
    """It predicts one learned value everywhere."""

    def __init__(self):
        super().__init__()
        self.value = self.add_weight((), "zeros")

    def call(self, x, t):
        return 0 * x + self.value


def two_pulls(p):
    """The sum is least at a value of 0.25."""
    return {"to 0": 3 * tf.reduce_mean(p.output**2, [1, 2, 3]), "to, 1": (p.output - 1) ** 2}


class Recorder(ddpm.Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def record(self, event, step, value):
        self.events.append((event, step, value))
        if (event, step) == self.stop_at:
            raise ddpm.StopTraining

    def on_step(self, step, scalars):
        self.record("step", step, scalars)

    def on_samples(self, step, images):
        self.record("samples", step, images)

    def on_evaluation(self, step, results):
        self.record("evaluation", step, results)

    def on_checkpoint(self, step, path):
        self.record("checkpoint", step, path)


@pytest.fixture
def train(tiny_data, tmp_path):
    def run(overrides=None, name="run", **options):
        return ddpm.train(tiny_config(overrides), tmp_path / name, data=tiny_data, **{"network": Constant} | options)

    return run


def scalars(workdir):
    with open(workdir / "scalars.csv") as file:
        return [
            {name: float(value) for name, value in row.items() if "per_sec" not in name} for row in csv.DictReader(file)
        ]


def test_a_loss_is_minimised_and_its_terms_are_shown(train, tmp_path):
    settings = {"train.steps": 200, "train.summary_every": 50, "train.microbatch_size": 2}
    model = train(settings, loss=two_pulls, strategy=ddpm.strategy(cpu_replicas=2))
    assert model.network.value.numpy() == pytest.approx(0.25, abs=0.002)
    last = scalars(tmp_path / "run")[-1]
    assert [last[name] for name in ("loss/to 0", "loss/to, 1", "train/loss")] == pytest.approx(
        [3 / 16, 9 / 16, 3 / 4], abs=2e-3
    )
    assert b"loss/to, 1" in next(tmp_path.glob("run/events.*")).read_bytes()
    with pytest.raises(ddpm.UserError, match=r"train\.loss was two_pulls, is now None"):
        train(settings)
    with pytest.raises(ddpm.UserError, match="needs your own loss, 'two_pulls'"):
        ddpm.train(model.config, tmp_path / "run", network=Constant)


@pytest.mark.parametrize(
    ("loss", "message"), [(lambda p: p.output, "by name"), (lambda p: {"a": p.x0}, "doesn't depend on any")]
)
def test_a_loss_that_cannot_train_is_explained(train, loss, message):
    with pytest.raises(ddpm.UserError, match=message):
        train(loss=loss)


def test_callbacks_hear_of_everything_and_can_stop_the_run(train, tmp_path):
    settings = {"train.summary_every": 2, "train.sample_every": 4, "evaluate": {"every": 4, "metrics": "loss"}}
    stopper, listener = Recorder(stop_at=("evaluation", 4)), Recorder()
    model = train(settings | {"train.steps": 99}, callbacks=[stopper, listener])
    (path,) = (value for event, _, value in listener.events if event == "checkpoint")  # it comes whenever it is whole
    others = [event for event in listener.events if event[0] != "checkpoint"]
    assert [event[:2] for event in others] == [("step", 2), ("step", 4), ("samples", 4), ("evaluation", 4)]
    _, values, images, results = (event[2] for event in others)
    assert values["train/loss"] == scalars(tmp_path / "run")[1]["train/loss"]
    assert results["loss"] == ddpm.evaluate(model, "loss")["loss"] and model.origin.step == 4
    np.testing.assert_array_equal(images, ddpm.sample(model, 4, steps=12))
    assert checkpoints.open_checkpoint(path).ends_run


def test_a_failing_callback_costs_no_steps(train, tmp_path):
    class Failing(ddpm.Callback):
        def on_step(self, step, scalars):
            raise OSError("the logging service is down")

    with pytest.raises(OSError, match="logging service"):
        train({"train.summary_every": 3}, callbacks=[Failing()])
    assert list(checkpoints.step_folders(str(tmp_path / "run"))) == [3]


def test_the_scalars_of_a_resumed_run_are_the_unbroken_ones(train, tmp_path):
    settings = {"train.steps": 9, "train.summary_every": 3, "train.sample_every": 4, "train.sample_count": 1}
    train(settings | {"train.checkpoint_secs": 0, "train.keep_checkpoints": 9}, "unbroken")
    run = shutil.copytree(tmp_path / "unbroken", tmp_path / "run")
    for step, path in checkpoints.step_folders(str(run)).items():
        if step > 4:  # back to the middle of a row's steps
            shutil.rmtree(path)
    (run / "scalars.csv").write_text((run / "scalars.csv").read_text() + "1")  # and a line that a kill cut short
    train(settings)
    assert [row["step"] for row in scalars(run)] == [3, 6, 9]
    assert scalars(run) == [pytest.approx(row, rel=1e-6) for row in scalars(tmp_path / "unbroken")]


def test_someone_elses_scalars_file_is_not_replaced(train, tmp_path):
    (tmp_path / "scalars.csv").write_text("epoch,accuracy\n")
    with pytest.raises(ddpm.UserError, match="is not ddpm's"):
        train(name=".")


class Chase(Denoising):
    """The model's value is pulled to 1, and a second network's to the model's, each by its own optimizer."""

    def __init__(self, model):
        super().__init__(model)
        with model.distribute_strategy.scope():
            self.critic = Constant()
        faster = model.config.train.model_copy(update={"optimizer": "rmsprop", "learning_rate": 0.03})
        self.groups |= {"critic": Group(self.critic, faster)}

    def losses(self, batch):
        own, critics = (network(batch.x0, batch.t) for network in (self.model.network, self.critic))
        return {"model": {"aim": (own - 1) ** 2}, "critic": {"lag": (critics - own) ** 2}}


def test_a_second_group_of_weights_learns_apart_and_resumes(tiny_data, tmp_path):
    def train(name, steps):
        config = tiny_config(
            {
                "model.network": "Constant",
                "train.steps": steps,
                "train.keep_checkpoints": 2,
                "train.summary_every": 10,
                "train.checkpoint_secs": 0,
            }
        )
        model = random_model(config, network=Constant)
        step = TrainStep(model, Chase(model))
        Trainer(step, ddpm.prepare(tiny_data), str(tmp_path / name)).train()
        return {group: {name: float(value) for name, value in values.items()} for group, values in step.state.items()}

    start, unbroken = (
        float(random_model(tiny_config({"model.network": "Constant"}), network=Constant).network.value),
        train("unbroken", 50),
    )
    assert unbroken["raw"]["value"] == pytest.approx(start + 50 * 0.01, abs=0.02)  # Adam moves by its rate each step
    assert unbroken["critic_raw"]["value"] == pytest.approx(unbroken["raw"]["value"], abs=0.1)
    assert unbroken["critic_optimizer"].keys() == {"value/ms", "value/mom"}
    assert (
        "critic/lag" in scalars(tmp_path / "unbroken")[0]
        and len(checkpoints.step_folders(str(tmp_path / "unbroken"))) == 2
    )
    train("resumed", 20)
    assert train("resumed", 50) == unbroken
