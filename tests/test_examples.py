"""The examples, run as their first lines say."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from support import ROOT, final_state

import ddpm
from ddpm.formats import checkpoints

NAMES = ["own_network", "own_loss"]


def script(name, *settings):
    return [sys.executable, ROOT / "examples" / f"{name}.py", *settings]


@pytest.mark.parametrize("name", NAMES)
def test_an_example_uses_only_public_names(name):
    text = (ROOT / "examples" / f"{name}.py").read_text()
    assert set(re.findall(r"\bddpm\.(\w+)", text)) <= {*ddpm.__all__, "Prediction", "denoising_loss"}
    assert "from ddpm" not in text


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_draws_clothes(name, tmp_path):
    """Its samples lie about as near to real clothes as other real clothes do, and are as varied."""
    subprocess.run(script(name), cwd=tmp_path, check=True)
    sheet = np.pad(Image.open(tmp_path / "runs" / name / "clothes.png"), (0, 2)).reshape(8, 30, 8, 30)
    samples = sheet.swapaxes(1, 2)[:, :, :28, :28].reshape(64, 28, 28, 1)
    real = ddpm.prepare("packaged:fashion_mnist_4000").read(range(4000))
    drawn, held_out = (
        ddpm.evaluate(samples=x, metrics="nearest", reference=real[64:])["nearest"] for x in (samples, real[:64])
    )
    assert drawn < 1.3 * held_out and samples.std(axis=0).mean() > 0.75 * real.std(axis=0).mean()


@pytest.mark.slow
def test_the_transformer_survives_kills_bit_for_bit(tmp_path):
    line = script("own_network", "train.steps=150", "train.checkpoint_secs=0", "train.summary_every=5")
    runs = [tmp_path / name / "runs" / "own_network" for name in ("killed", "unbroken")]
    for run in runs:
        os.makedirs(run.parent)
    for step in (20, 70):
        with subprocess.Popen(line, cwd=tmp_path / "killed") as process:
            while max(checkpoints.step_folders(str(runs[0])), default=0) < step:
                assert process.poll() is None
                time.sleep(0.01)
            process.kill()
    for run in runs:
        subprocess.run(line, cwd=run.parents[1], check=True)
    np.testing.assert_equal(*map(final_state, runs))
    killed, unbroken = (np.loadtxt(run / "scalars.csv", delimiter=",", skiprows=1, usecols=(0, 1)) for run in runs)
    np.testing.assert_allclose(killed, unbroken, rtol=1e-5)
