"""Writing in the background, and the dry run, which writes nothing."""

import csv
import threading

import numpy as np
import pytest
from support import contents, final_state, tiny_config

import ddpm
from ddpm.cli.main import run
from ddpm.formats import checkpoints
from ddpm.io import files


def test_training_goes_on_while_the_disk_is_stuck(tiny_run, tiny_data, tmp_path, monkeypatch):
    """No file can be written until the last step has been taken."""
    finished, writing, workdir = threading.Event(), files.writing, tmp_path / "run"

    def stuck(path, *arguments):
        assert not path.startswith(str(workdir)) or finished.wait(60)
        return writing(path, *arguments)

    class Release(ddpm.Callback):
        def on_step(self, step, scalars):
            if step == 6:
                assert not checkpoints.finished(str(workdir)) and not (workdir / "samples").exists()
                finished.set()

        def on_checkpoint(self, step, path):
            assert checkpoints.open_checkpoint(path).step == step

    monkeypatch.setattr(files, "writing", stuck)
    settings = {"train.summary_every": 1, "train.sample_every": 2, "evaluate": {"every": 4, "metrics": "loss"}}
    ddpm.train(tiny_config(settings), workdir, data=tiny_data, callbacks=[Release()])
    assert list(checkpoints.step_folders(str(workdir))) == [2, 6]  # none was begun while another was being written
    assert len(list(workdir.glob("samples/*.png"))) == 3 and len(list(workdir.glob("evaluation/*/*.json"))) == 2
    assert [row["step"] for row in csv.DictReader((workdir / "scalars.csv").read_text().splitlines())] == list("123456")
    np.testing.assert_equal(final_state(workdir), final_state(tiny_run))
    early = ddpm.train(tiny_config({"train.steps": 2}), tmp_path / "early", data=tiny_data)
    assert ddpm.load(checkpoints.step_path(str(workdir), 2)).digest() == early.digest()


def test_no_result_is_written_after_a_checkpoint_that_failed(tiny_data, tmp_path, monkeypatch):
    """It would make the folder look like someone else's, and block the rerun."""

    def full(*_):
        raise OSError("No space")

    monkeypatch.setattr(checkpoints, "write", full)
    with pytest.raises(OSError, match="No space"):
        ddpm.train(tiny_config({"train.sample_every": 2}), tmp_path, data=tiny_data)
    assert not (tmp_path / "samples").exists()


def test_a_dry_run_forecasts_the_run_and_leaves_nothing(tiny_run, tiny_data, tmp_path, capsys):
    settings = {"train.sample_every": 3, "train.checkpoint_secs": 0}
    forecast = ddpm.train(tiny_config(settings), tmp_path / "new" / "run", data=np.load(tiny_data), dry_run=True)
    assert not list(tmp_path.iterdir())
    assert forecast.steps == 6 and forecast.training_secs == pytest.approx(6 / forecast.steps_per_sec)
    assert forecast.sampling_secs > 0 and forecast.memory_bytes > 1e8
    stored = sum(len(content) for name, content in contents(tiny_run).items() if name.endswith("safetensors"))
    assert stored < forecast.workdir_bytes < 1.5 * stored


def test_a_dry_run_refuses_what_the_run_would(tiny_run, tiny_data, capsys):
    before = contents(tiny_run)
    assert run(["train", "--config=quickstart", f"--data={tiny_data}", f"--workdir={tiny_run}", "--dry_run"]) == 2
    assert "belongs to another run" in capsys.readouterr().err and contents(tiny_run) == before
