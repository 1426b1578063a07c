import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import command, final_state, tiny_config, write_config

import ddpm
from ddpm.formats import checkpoints
from ddpm.io import files, lease
from ddpm.training.workdir import LEASE, sole_trainer

EVERY_STEP = {"train.checkpoint_secs": 0, "train.summary_every": 1, "train.steps": 1_000_000}


def newest_step(workdir):
    return max(
        (step for step, path in checkpoints.step_folders(str(workdir)).items() if checkpoints.is_checkpoint(path)),
        default=0,
    )


def start_training(config, data, workdir, until):
    line = command(
        "train", "--config", write_config(workdir.parent / "a.yaml", config), "--data", data, "--workdir", workdir
    )
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
    while not until():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_trainer_is_refused(tiny_data, tmp_path, number):
    config, workdir = tiny_config({"train.steps": 1_000_000}), tmp_path / "run"
    process = start_training(config, tiny_data, workdir, until=lambda: list(workdir.glob("events.*")))
    try:
        with pytest.raises(ddpm.UserError, match="Another trainer"):
            ddpm.train(config, workdir, data=tiny_data)
        process.send_signal(number)
        said = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert newest_step(workdir) > 0 and process.returncode == 1
    assert said.endswith(f"resume from step {newest_step(workdir):,}.\n") and "Traceback" not in said


@pytest.mark.parametrize("failing_write", range(5))
def test_a_full_disk_leaves_the_last_checkpoint(tiny_run, tiny_data, tmp_path, monkeypatch, failing_write):
    workdir, writes = shutil.copytree(tiny_run, tmp_path / "run"), iter(range(9))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    ddpm.prepare(tiny_data, image_size=8, channels=3)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        ddpm.train(tiny_config({"train.steps": 7}), workdir, data=tiny_data)
    np.testing.assert_equal(final_state(workdir), final_state(tiny_run))
    assert not list(workdir.rglob("*.partial"))


def test_at_a_url_a_live_trainer_is_told_from_a_dead_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECS", 0.3)
    url = f"file://{tmp_path}"  # TensorFlow 2.19's ram:// can't overwrite a file
    files.write(f"{url}/{LEASE}", b"left by a killed trainer")
    with sole_trainer(url), pytest.raises(ddpm.UserError, match="Another trainer"):
        sole_trainer(url).__enter__()
    assert not files.exists(f"{url}/{LEASE}")


@pytest.mark.slow
def test_twenty_kills_change_no_bit(tiny_data, tmp_path):
    """Saving at every step takes much of the time, so many of the kills fall inside a save."""
    moments, workdir = random.Random(0), tmp_path / "killed"
    for _ in range(20):
        before = newest_step(workdir)
        process = start_training(
            tiny_config(EVERY_STEP), tiny_data, workdir, lambda at=before: newest_step(workdir) > at
        )
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        assert "damaged" not in process.communicate()[1]
    config = tiny_config({"train.steps": newest_step(workdir) + 3})
    for folder in (workdir, tmp_path / "unbroken"):
        ddpm.train(config, folder, data=tiny_data)
    np.testing.assert_equal(final_state(workdir), final_state(tmp_path / "unbroken"))


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps(tiny_data, tmp_path):
    def peak_megabytes(steps):
        config = tiny_config({"train.steps": steps, "train.sample_every": 500})
        line = command("train", "--config", write_config(tmp_path / f"{steps}.yaml", config), "--data", tiny_data)
        # Through a small parent, as a child's peak starts from the size of the process that made it.
        launcher = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        printed = subprocess.check_output([sys.executable, "-c", launcher, *line], cwd=tmp_path)
        return int(printed.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10)

    short, long = peak_megabytes(1_000), peak_megabytes(10_000)
    print(short, long)
    assert long < 1.1 * short
