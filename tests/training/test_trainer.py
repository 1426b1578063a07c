import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import before_each_batch, final_state, normal, random_images, tiny_config

import ddpm
from ddpm.formats import checkpoints
from ddpm.training.step import TrainStep


def test_a_run_writes_summaries_grids_and_the_newest_checkpoints(tiny_run):
    steps = {}
    for record in tf.data.TFRecordDataset([str(path) for path in sorted(tiny_run.rglob("events.*"))]):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            steps.setdefault(value.tag, []).append(event.step)
    for tag in ("loss", "gnorm", "pnorm", "lr", "images_per_sec"):
        assert steps[f"train/{tag}"] == [1, 2, 3, 4, 5, 6]
    assert sorted(steps["samples"]) == [3, 6]
    assert Image.open(tiny_run / "samples" / "step-00000006.png").size == (18, 18)
    assert list(checkpoints.step_folders(str(tiny_run))) == [4, 5, 6]


def test_a_resumed_run_equals_an_unbroken_one(tiny_run, tiny_data, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "checkpoints" / "step-00000006" / "checkpoint.json").unlink()  # killed during the save
    (run / "checkpoints" / "step-00000005" / "optimizer.safetensors").write_bytes(b"damaged")
    ddpm.train(tiny_config(), run, data=tiny_data)
    np.testing.assert_equal(final_state(run), final_state(tiny_run))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model.width": 16}, "model.width was 8, is now 16"), ({"seed": 1}, "seed was 0"), ({}, "data.source was")],
)
def test_another_runs_folder_is_refused(tiny_run, tmp_path, change, message):
    np.save(tmp_path / "other.npy", random_images(21, seed=1))
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.train(tiny_config(change), tiny_run, data=tmp_path / "other.npy")


def test_divergence_stops_the_run_with_advice(tiny_data, tmp_path):
    with pytest.raises(ddpm.NumericalError, match=r"Lower train\.learning_rate"):
        ddpm.train(tiny_config({"train.learning_rate": 1e30, "train.steps": 10_000}), tmp_path, data=tiny_data)
    assert not checkpoints.finished(str(tmp_path))


def test_diverging_leaves_the_good_checkpoints(tiny_run, tiny_data, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with pytest.raises(ddpm.NumericalError):
        ddpm.train(
            tiny_config({"train.learning_rate": 1e30, "train.steps": 99, "train.checkpoint_secs": 0}),
            run,
            data=tiny_data,
        )
    assert ddpm.load(checkpoints.step_path(str(run), 6)).digest() == ddpm.load(tiny_run).digest()


def test_training_always_has_an_end():
    assert ddpm.Config().train.steps == 800_000
    with pytest.raises(ddpm.UserError, match="can't be empty"):
        tiny_config({"train.steps": None})


def test_a_batch_that_memory_cannot_hold_is_refused_before_it_is_read(tiny_data, tmp_path):
    with pytest.raises(ddpm.UserError, match=r"Lower train\.batch_size"):
        ddpm.train(tiny_config({"train.batch_size": 2**20, "data.image_size": 256}), tmp_path, data=tiny_data)


def test_a_batch_that_replicas_do_not_divide(tiny_data, tmp_path):
    with pytest.raises(ddpm.UserError, match="multiple of 3, such as 9"):
        ddpm.train(tiny_config(), tmp_path, data=tiny_data, strategy=ddpm.strategy(cpu_replicas=3))


@pytest.mark.parametrize("preset", ["images", "fashion_mnist"])
def test_a_recipe_learns_a_dark_single_hue_without_drift(preset, tmp_path):
    brightness = 1 + 0.2 * normal(64, 1, 1, 1) + 0.1 * normal(64, 16, 16, 1, seed=1)
    images = np.rint(brightness * [60, 20, 10]).astype(np.uint8)
    np.save(tmp_path / "dark.npy", images)
    recipe = ddpm.load_config(preset)
    small = {"data.image_size": 16, "model.width": 16, "model.dropout": 0, "train.steps": 800}
    config = tiny_config({"train": recipe.train.model_dump(), "diffusion": recipe.diffusion.model_dump()})
    config = ddpm.load_config(
        config, small | {"model.block_size": recipe.model.block_size, "train.batch_size": 16, "train.sample_every": 0}
    )
    model = ddpm.train(config, f"ram://dark-{preset}", data=tmp_path / "dark.npy")
    for sampler, steps in [("adams", 20), ("ddim", 20), ("ancestral", 50)]:
        means = ddpm.sample(model, 128, sampler, steps).mean(axis=(0, 1, 2))
        np.testing.assert_allclose(means, images.mean(axis=(0, 1, 2)), atol=4, err_msg=sampler)
    assert ddpm.load(f"ram://dark-{preset}").digest() == model.digest()


def test_folders_that_are_not_this_runs_to_write_in(tiny_data, tmp_path):
    (tmp_path / "model_index.json").touch()
    with pytest.raises(ddpm.UserError, match="holds a model, not a run"):
        ddpm.train(tiny_config(), tmp_path, data=tiny_data)
    with pytest.raises(ddpm.UserError, match="join its own data"):
        ddpm.train(tiny_config(), tmp_path / "runs" / "a", data=tmp_path)


def test_an_unlucky_last_step_and_a_failed_preview_lose_nothing(tiny_data, tmp_path, monkeypatch, capsys):
    draw = TrainStep.draw

    def poisoned(self, images, labels, step):
        batch = draw(self, images, labels, step)
        return batch._replace(eps=batch.eps * tf.where(step == 5, np.nan, 1.0))

    monkeypatch.setattr(TrainStep, "draw", poisoned)
    before_each_batch(monkeypatch, lambda x: x.fill(np.nan))
    ddpm.train(tiny_config({"train.sample_every": 2}), tmp_path, data=tiny_data)
    assert "Step 2 was not sampled" in capsys.readouterr().err
    assert checkpoints.open_checkpoint(checkpoints.step_path(str(tmp_path), 6)).notes["skipped_steps"] == 1


def test_a_runs_checkpoints_folder_is_no_workdir(tiny_run, tiny_data):
    with pytest.raises(ddpm.UserError, match=f"give `workdir` {tiny_run}"):
        ddpm.train(tiny_config(), tiny_run / "checkpoints", data=tiny_data)
