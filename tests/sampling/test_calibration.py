import json

import numpy as np
import pytest
import tensorflow as tf
from support import HUB_MODEL, gaussian_model, model_with_network, normal, shared, tiny_config

import ddpm
from ddpm.cli.main import run
from ddpm.diffusion.process import at
from ddpm.sampling.calibration import sampling_error


def two_tone_model():
    """The exact denoiser for pixels near -0.5 or 0.5, which no linear table solves exactly."""

    def network(x, t):
        signal, noise = at(model.schedule.alpha, t), at(model.schedule.sigma, t)
        variance = (0.3 * signal) ** 2 + noise**2
        centre = 0.5 * tf.tanh(0.5 * signal * x / variance)
        return centre + 0.3**2 * signal / variance * (x - signal * centre)

    model = model_with_network(tiny_config({"diffusion.prediction": "xstart"}), network)
    return model


def pixels_error(images, converged):
    return sampling_error(images / 127.5 - 1, converged)


def test_a_plan_beats_the_default_on_new_noise_as_its_report_says(tmp_path):
    model, noise = two_tone_model(), normal(32, 8, 8, 3)
    report = ddpm.calibrate(model, tmp_path / "plan.json", steps=4)
    converged = ddpm.sample(model, sampler="unipc3", steps=300, grid="karras", noise=noise) / 127.5 - 1
    fitted, default = (
        pixels_error(ddpm.sample(model, 32, name, 4, noise=noise), converged)
        for name in (tmp_path / "plan.json", "adams")
    )
    assert fitted < default / 2
    assert (fitted, default) == pytest.approx((report["error"], report["default_error"]), rel=0.15, abs=0.3)


def test_the_commands_and_their_refusals(tiny_run, tmp_path, capsys):
    plan = tmp_path / "plan.json"
    assert run(f"calibrate --ckpt {tiny_run} --steps 2 --out {plan}".split()) == 0
    assert "adams" in capsys.readouterr().out and json.loads(plan.read_text())["model"]["step"] == 6
    assert str(tiny_run.parent) not in plan.read_text()
    assert run(f"sample --ckpt {tiny_run} --sampler {plan} --out {tmp_path}/a.png".split()) == 0
    with pytest.raises(ddpm.UserError, match="for other weights"):
        ddpm.sample(gaussian_model(), sampler=plan)
    with pytest.raises(ddpm.UserError, match="its own 2 steps"):
        ddpm.sample(ddpm.load(tiny_run), sampler=plan, steps=3)
    plan.write_text("[]")
    with pytest.raises(ddpm.UserError, match="not a plan"):
        ddpm.sample(gaussian_model(), sampler=plan)


@pytest.mark.slow
def test_the_hub_model_beats_diffusers_best(tmp_path):
    model, expected = ddpm.load(HUB_MODEL), np.load(shared("reference/cifar10_hub.npz"))

    def error(sampler, steps):
        return pixels_error(ddpm.sample(model, 16, sampler, steps, noise=expected["noise"]), expected["converged"])

    assert error(None, 5) < 15.2 and error(None, 10) < 6.8 and error(None, 20) < 1.7
    ddpm.calibrate(model, tmp_path / "plan.json", steps=10)
    assert error(tmp_path / "plan.json", 10) <= 1.7
