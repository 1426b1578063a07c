import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import normal, random_model, tiny_config

import ddpm
from ddpm.formats import checkpoints, loading


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_a_new_process_gives_identical_output(tmp_path):
    model, x = random_model(tiny_config({"model.multipliers": [1, 2]})), normal(2, 8, 8, 3)
    checkpoints.write(str(tmp_path), 0, model.config, {"ema": model.named_weights()}, {})
    np.save(tmp_path / "x.npy", x)
    script = "import ddpm, numpy as np; np.save('y.npy', ddpm.load('.').unet(np.load('x.npy'), [1, 900]))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model.unet(x, [1, 900]))


def test_a_run_its_checkpoint_folder_or_one_checkpoint(tiny_run):
    places = {"": 6, "checkpoints": 6, "checkpoints/step-00000005": 5, "checkpoints/step-00000004/checkpoint.json": 4}
    assert {place: loading.read(tiny_run / place).origin.step for place in places} == places
    ema, raw = (loading.read(tiny_run, weights).weights["conv_in.kernel"] for weights in ("ema", "raw"))
    assert (ema != raw).any()


@pytest.mark.parametrize("name", ["ema.safetensors", "checkpoint.json"])
def test_a_damaged_newest_is_reported_and_passed_over(run, name, capsys):
    path = run / "checkpoints" / "step-00000006" / name
    path.write_bytes(path.read_bytes()[:-4] + b"\0\0\0\0")
    assert loading.read(run).origin.step == 5
    assert "step-00000006 is damaged" in capsys.readouterr().err


def test_a_later_format_is_refused(run):
    path = run / "checkpoints" / "step-00000006" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ddpm.UserError, match="Upgrade ddpm"):
        ddpm.load(run)


def test_a_saved_model_is_named_as_one(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ddpm.UserError, match="is a SavedModel"):
        ddpm.load(tmp_path)


def test_no_model_there(tmp_path):
    with pytest.raises(ddpm.UserError, match="holds no model"):
        ddpm.load(tmp_path)
    with pytest.raises(ddpm.UserError, match="no file or folder"):
        ddpm.load("runs/mistyped")


def test_a_run_may_itself_be_called_checkpoints(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "checkpoints")
    assert ddpm.load(run).digest() == ddpm.load(run / "checkpoints").digest() == ddpm.load(tiny_run).digest()


def test_a_change_to_what_the_weights_mean_is_noticed(run):
    path = run / "checkpoints" / "step-00000006" / "checkpoint.json"
    path.write_text(path.read_text().replace('"timesteps": 1000', '"timesteps": 3000'))
    with pytest.raises(ddpm.UserError, match="not those that it was trained with"):
        ddpm.load(path.parent)


def test_a_later_releases_settings_are_not_taken_for_damage(run, tiny_data):
    path = run / "checkpoints" / "step-00000006" / "checkpoint.json"
    path.write_text(path.read_text().replace('"train": {', '"train": {"new_setting": 1,'))
    with pytest.raises(ddpm.UserError, match="later release"):
        ddpm.train(tiny_config(), run, data=tiny_data)
    assert "new_setting" in path.read_text()
