"""Files written by earlier releases. They are never regenerated: every later release must open them."""

import shutil

import numpy as np
import pytest
from support import ROOT, assert_close

import ddpm

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("name", ["version_1", "version_2", "version_3"])
def test_a_checkpoint_and_plan_give_what_they_gave(name):
    model, expected = ddpm.load(STORED / name), np.load(STORED / name / "expected.npz")
    assert_close(model.unet(expected["x"], [3, 700]), expected["output"], 1e-5)
    np.testing.assert_allclose(
        ddpm.sample(model, 2, STORED / name / "plan.json"), expected["samples"].astype(int), atol=1
    )


@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_a_run_resumes(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    assert ddpm.train(ddpm.load(run).config, run, overrides={"train.steps": 21}).origin.step == 21


def test_a_version_1_run_resumes_with_its_own_class_numbers_and_colours(tmp_path, monkeypatch):
    """It numbered its classes 10, 2 and ignored the pictures' Display P3 profiles."""
    monkeypatch.chdir(shutil.copytree(STORED / "version_1_classes", tmp_path / "copy"))
    model = ddpm.train("config.yaml", "run", overrides={"train.steps": 3})
    assert (model.origin.step, model.config.model.classes) == (3, ("10", "2"))
    assert not ddpm.evaluate(model, "loss")["notes"]


def test_a_version_1_run_goes_on_reading_its_deep_stack_as_one_8_bit_colour_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "version_1_deep", tmp_path / "copy"))
    model = ddpm.train("config.yaml", "run", overrides={"train.steps": 3})
    samples = ddpm.sample(model, 1, steps=2)
    assert (model.origin.step, samples.dtype, samples.shape) == (3, np.uint8, (1, 8, 8, 3))
    assert ddpm.evaluate(model, "bpd")["reference_count"] == 2 < ddpm.prepare("images", image_size=8).count


def test_a_version_3_run_resumes_on_its_deep_data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "version_3", tmp_path / "run"))
    model = ddpm.train(ddpm.load(".").config, ".", overrides={"train.steps": 21})
    assert (model.origin.step, model.codec.values) == (21, ("int16", (-1000, 2000), ()))
