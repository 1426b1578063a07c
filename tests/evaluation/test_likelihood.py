import json

import numpy as np
import pytest
from support import HUB_MODEL, gaussian_model, normal, run_command, shared

import ddpm


@pytest.fixture(scope="module")
def gaussian_images(tmp_path_factory):
    path = tmp_path_factory.mktemp("gaussian") / "images.npy"
    np.save(path, np.clip(np.rint(127.5 * (1 + 0.25 * normal(200, 8, 8, 3))), 0, 255).astype(np.uint8))
    return path


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_bound_of_an_ideal_model_is_near_the_entropy(gaussian_images, schedule):
    model = gaussian_model({"diffusion.schedule": schedule, "diffusion.timesteps": 500})
    exact, estimate = (ddpm.evaluate(model, "bpd", gaussian_images, exact=exact) for exact in (True, False))
    entropy = np.log2(0.25 * 127.5 * np.sqrt(2 * np.pi * np.e))
    assert entropy - 0.02 < exact["bpd"] < entropy + 0.25
    assert estimate["bpd"] == pytest.approx(exact["bpd"], abs=3 * estimate["bpd_error"])
    assert estimate["bpd_error"] < 0.02 and exact["bpd_calls"] >= 20 * estimate["bpd_calls"]

    curve = exact["bpd_by_timestep"]
    assert exact["bpd_prior"] + sum(curve["term"]) == pytest.approx(exact["bpd"])
    assert curve["rate"][0] + exact["bpd_decoder"] == pytest.approx(exact["bpd"])
    least_error = 1 / (1 / 0.25**2 + (model.schedule.alpha / model.schedule.sigma) ** 2)
    np.testing.assert_allclose(curve["x0_mse"], least_error, rtol=0.05)


def test_the_loss_of_an_ideal_model_is_analytic(gaussian_images):
    model = gaussian_model()
    signal, noise = (0.25 * model.schedule.alpha) ** 2, model.schedule.sigma**2
    results = ddpm.evaluate(model, "loss", gaussian_images)
    assert results["loss"] == pytest.approx(np.mean(signal / (signal + noise)), abs=3 * results["loss_error"])


@pytest.mark.slow
def test_the_hub_models_bound():
    images = shared("reference/cifar10_test_100.npz")
    result = run_command("evaluate", "--ckpt", HUB_MODEL, "--metrics", "bpd", "--reference", images, "--json")
    results = json.loads(result.stdout)
    assert results["bpd"] == pytest.approx(3.80, abs=0.05)
    assert results["bpd_decoder"] == pytest.approx(1.98, abs=0.02)
    assert results["bpd_calls"] <= 100 * 1000 / 20
