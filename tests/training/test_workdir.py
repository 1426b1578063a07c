"""What a run keeps, and what it refuses to run beside."""

import math
import shutil
import types

import numpy as np
import pytest
from support import contents, final_state, tiny_config

import ddpm
from ddpm.formats import checkpoints
from ddpm.training import retention

WEIGHTS = {"ema": {"w": types.SimpleNamespace(numpy=lambda: np.ones(1, np.float32))}}


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def save(workdir, steps, config):
    for step in steps:
        checkpoints.write(checkpoints.step_path(str(workdir), step), step, config, WEIGHTS, {})
        retention.keep_snapshot(str(workdir), step, config, WEIGHTS, {})
        retention.prune(str(workdir), step, config.train.keep_checkpoints)
    return [list(checkpoints.step_folders(str(workdir), folder)) for folder in ("checkpoints", "snapshots")]


@pytest.mark.parametrize("name", ["checkpoints/step-50000/model.pt", "checkpoints/step-00000003/ema.safetensors"])
def test_another_programs_checkpoints_are_never_deleted(tiny_data, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("theirs")
    with pytest.raises(ddpm.UserError, match="another program"):
        ddpm.train(tiny_config(), tmp_path, data=tiny_data)
    save(tmp_path, range(60_000, 60_005), tiny_config({"train.steps": 10**6}))
    assert (tmp_path / name).read_text() == "theirs"


def test_pruning_spares_what_the_user_added_or_linked_and_clears_what_a_kill_left(tmp_path):
    config, folder = tiny_config({"train.steps": 99}), tmp_path / "checkpoints"
    save(tmp_path, [1, 2, 3], config)
    (folder / "step-00000001" / "notes.txt").write_text("mine")
    (folder / "step-00000002").rename(tmp_path / "moved")
    (folder / "step-00000002").symlink_to(tmp_path / "moved")
    (folder / "step-00000003" / "checkpoint.json").rename(folder / "step-00000003" / ".unfinished")
    checkpoints.delete(str(folder / "step-00000002"))  # as a new best checkpoint does with the last
    assert save(tmp_path, [4, 5, 6, 7], config)[0] == [1, 2, 5, 6, 7]
    assert contents(folder / "step-00000001") == {"notes.txt": b"mine"} and len(contents(tmp_path / "moved")) == 2


def test_snapshots_lie_at_ever_wider_steps_within_their_bound(tmp_path):
    newest, snapshots = save(tmp_path, range(4000, 800_001, 4000), tiny_config({"train.steps": 800_000}))
    assert newest == [792_000, 796_000, 800_000] and len(snapshots) == 12
    assert snapshots[-3:] == [372_000, 528_000, 744_000]  # the first saves after 2^18.5, 2^19 and 2^19.5
    assert np.diff(np.log(snapshots[-8:])) == pytest.approx(math.log(2) / 2, abs=0.06)
    assert save(tmp_path / "none", [1, 2], tiny_config({"train.keep_snapshots": 0}))[1] == []


def test_extending_a_run_keeps_its_finished_model_and_earlier_averages(run, tiny_run, tiny_data):
    ddpm.train(
        tiny_config({"train.steps": 12, "train.checkpoint_secs": 0, "train.summary_every": 1}), run, data=tiny_data
    )
    assert list(checkpoints.step_folders(str(run))) == [6, 10, 11, 12]
    assert list(checkpoints.step_folders(str(run), "snapshots")) == [1, 2, 3, 4, 6, 8, 12]
    early = ddpm.load(run / "snapshots" / "step-00000004")
    assert early.digest() == ddpm.load(tiny_run / "checkpoints" / "step-00000004").digest()
    assert ddpm.load(run / "checkpoints" / "step-00000006").digest() == ddpm.load(tiny_run).digest()


def test_an_earlier_runs_results_are_not_taken_for_the_new_ones(run, tiny_data):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "snapshots")
    before = contents(run)
    with pytest.raises(ddpm.UserError, match=r"no checkpoint to resume.*samples"):
        ddpm.train(tiny_config({"train.learning_rate": 1}), run, data=tiny_data)
    assert contents(run) == before


def test_a_run_that_is_taken_back_draws_its_grids_again(run, tiny_data):
    grid = run / "samples" / "step-00000006.png"
    before = grid.read_bytes()
    shutil.rmtree(run / "checkpoints" / "step-00000006")
    ddpm.train(tiny_config({"train.learning_rate": 0.1, "train.sample_every": 3}), run, data=tiny_data)
    assert grid.read_bytes() != before


@pytest.mark.parametrize("change", [{"train.learning_rate": 1e-3}, {"data.flip": False}, {"train.steps": 5}])
def test_a_finished_run_refuses_settings_that_it_would_not_apply(run, tiny_run, tiny_data, change):
    with pytest.raises(ddpm.UserError, match=f"would change nothing: {next(iter(change))} was"):
        ddpm.train(tiny_config(change), run, data=tiny_data)
    assert ddpm.train(tiny_config({"train.summary_every": 7}), run, data=tiny_data).origin.step == 6
    np.testing.assert_equal(final_state(run), final_state(tiny_run))


def test_a_run_that_is_called_checkpoints_can_be_watched(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "checkpoints")
    assert next(ddpm.watch(run, "nearest", num=1, steps=1))["step"] == 4
    with pytest.raises(ddpm.UserError, match="not a run's folder"):
        next(ddpm.watch(run / "checkpoints", "loss"))


def test_a_run_that_is_ended_by_lowering_its_steps_counts_as_finished(run, tiny_data):
    shutil.rmtree(run / "checkpoints" / "step-00000006")
    ddpm.train(tiny_config({"train.steps": 5}), run, data=tiny_data)
    assert save(run, range(6, 10), tiny_config({"train.steps": 99}))[0] == [5, 7, 8, 9]
