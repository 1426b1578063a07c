import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    HUB_MODEL,
    class_model,
    gaussian_model,
    model_with_network,
    normal,
    random_images,
    shared,
    tiny_config,
)

import ddpm
from ddpm.cli.main import run
from ddpm.config import DiffusionConfig
from ddpm.config.schema import SAMPLER_NAMES
from ddpm.diffusion.process import at
from ddpm.diffusion.schedule import Schedule
from ddpm.sampling.editing_plans import repainting, slerp

SPREAD = 0.25
LEFT = np.broadcast_to(np.arange(8) < 4, (8, 8))


@pytest.fixture(scope="module")
def model():
    return gaussian_model(spread=SPREAD)


def typical(count, seed=0):
    return np.rint((np.clip(SPREAD * normal(count, 8, 8, 3, seed=seed), -1, 1) + 1) * 127.5).astype(np.uint8)


def centred(images):
    return images / 127.5 - 1


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def share_of_signal(model, t):
    """In the variance of x_t."""
    power = SPREAD**2 * model.schedule.alpha_bar[t]
    return power / (power + 1 - model.schedule.alpha_bar[t])


@pytest.mark.parametrize("sampler", [name for name in SAMPLER_NAMES if name not in ("ancestral", "dpm_sde")])
def test_a_variation_keeps_as_much_as_the_noise_leaves(model, sampler):
    images = typical(40)
    varied = ddpm.vary(model, images, 0.15, sampler=sampler, steps=51)
    assert centred(varied).std() == pytest.approx(SPREAD, rel=0.06)
    assert correlation(varied, images) == pytest.approx(share_of_signal(model, 149) ** 0.5, abs=0.03)


def test_the_ends_of_strength(model):
    images = typical(40)
    assert np.abs(ddpm.vary(model, images, 1e-6).astype(int) - images).mean() < 2
    assert abs(correlation(ddpm.vary(model, images, 1), images)) < 0.04


@given(steps=st.integers(2, 60), visits=st.integers(1, 5), name=st.sampled_from(["linear", "cosine"]))
def test_repainting_stays_on_the_forward_process(steps, visits, name):
    schedule = Schedule(DiffusionConfig(schedule=name))
    plan = repainting(schedule, steps, visits)
    then = schedule.alpha_bar_at(np.append(plan.t[1:], -1))
    np.testing.assert_allclose(
        plan.x_coefficients * schedule.alpha[plan.t] + plan.x0_coefficients[:, 0], np.sqrt(then), atol=1e-9
    )
    np.testing.assert_allclose(
        (plan.x_coefficients * schedule.sigma[plan.t]) ** 2 + plan.noise_coefficients**2, 1 - then, atol=1e-9
    )
    assert len(plan) == (steps - 1) * visits + 1


def test_inpainting_keeps_known_pixels_and_more_visits_match_them_better():
    def flat_images(x, t):  # the exact denoiser for images of one grey, which is N(0, 0.4^2)
        signal, noise = at(model.schedule.alpha, t), at(model.schedule.sigma, t)
        gain = 0.16 * signal / (0.16 * signal**2 + noise**2 / 192)
        return gain * tf.reduce_mean(x, [1, 2, 3], keepdims=True) + 0 * x

    model = model_with_network(tiny_config({"diffusion.prediction": "xstart"}), flat_images)
    image, errors = np.full((8, 8, 3), 200, np.uint8), []
    for visits in (1, 2, 32):
        painted = ddpm.inpaint(model, image, LEFT, 256, steps=10, visits=visits)
        errors.append(np.abs(painted[:, LEFT] - 200.0).mean())
    assert errors[2] < errors[1] < errors[0] and errors[2] < 0.6 * errors[0]
    images = random_images(3)
    np.testing.assert_array_equal(
        ddpm.inpaint(model, images, LEFT, 2, steps=3)[:, ~LEFT], images.repeat(2, 0)[:, ~LEFT]
    )


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_inversion_finds_the_noise_of_a_sample(schedule):
    model, noise = gaussian_model({"diffusion.schedule": schedule, "diffusion.prediction": "v"}), normal(4, 8, 8, 3)
    found = ddpm.invert(model, ddpm.sample(model, noise=noise, steps=50))
    assert np.sqrt(np.square(found - noise).mean()) < 0.02


def test_interpolation_by_inversion_ends_in_its_images_and_keeps_their_contrast(model):
    first, second = typical(2)
    path = ddpm.interpolate(model, first, second, 5)
    np.testing.assert_allclose(path[[0, -1]], np.stack([first, second]).astype(int), atol=2)
    np.testing.assert_allclose(centred(path).std(axis=(1, 2, 3)), SPREAD, rtol=0.12)
    assert (np.diff([correlation(image, second) for image in path]) > 0).all()


def test_interpolation_at_a_time_is_linear_for_a_linear_model(model):
    first, second = typical(2)
    path = ddpm.interpolate(model, first, second, 3, time=100).astype(float)
    np.testing.assert_allclose(path[2] - path[0], share_of_signal(model, 100) * (second - first.astype(float)), atol=3)
    np.testing.assert_allclose(path[1], (path[0] + path[2]) / 2, atol=1)


def test_the_arc_between_equal_noises_is_that_noise():
    np.testing.assert_allclose(slerp(normal(9), normal(9), np.linspace(0, 1, 3)), [normal(9)] * 3, atol=1e-5)


def test_samples_agree_as_far_as_they_share_their_latent(model):
    for t in (50, 150, 999):
        images = ddpm.sample(model, 8, "ancestral", 200, share_until=t)
        pairs = np.corrcoef(images.reshape(8, -1))[np.triu_indices(8, 1)]
        assert pairs.mean() == pytest.approx(share_of_signal(model, t), abs=0.08)
    with pytest.raises(ddpm.UserError, match="above 19"):
        ddpm.sample(model, 2, share_until=10)
    with pytest.raises(ddpm.UserError, match="never part"):
        ddpm.sample(model, 2, "ddim", share_until=500)


def test_a_progression_starts_at_the_mean_image_and_ends_in_the_sample(model, tmp_path):
    frames = ddpm.progression(model, 4, 5, sampler="ddim", steps=21)
    np.testing.assert_array_equal(frames[:, -1], ddpm.sample(model, 4, "ddim", 21))
    assert np.abs(centred(frames[:, 0])).max() < 0.01 and (np.diff(frames.std(axis=(0, 2, 3, 4))) > 0).all()
    for name in ("a.npz", "a.png", "a.gif", "a"):
        ddpm.save_samples(model, tmp_path / name, 4, "ddim", 21, frames=5)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], frames)
    np.testing.assert_array_equal(np.array(Image.open(tmp_path / "a.png"))[10:18, 30:38], frames[1, 3])
    np.testing.assert_array_equal(np.array(Image.open(tmp_path / "a" / "000001.png"))[:, 30:38], frames[1, 3])
    assert Image.open(tmp_path / "a.gif").n_frames == 5


def test_an_edit_has_no_class_unless_given_one():
    model, grey = class_model({"sample.guidance": 3}), np.full((8, 8, 3), 128, np.uint8)
    assert centred(ddpm.vary(model, grey, 1, 4)).mean() == pytest.approx(0, abs=0.02)
    assert centred(ddpm.vary(model, grey, 1, 4, labels="dark")).mean() == pytest.approx(-0.6, abs=0.02)
    by_input = centred(ddpm.vary(model, [grey, grey], 1, 2, labels="dark,light")).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(by_input, [-0.6, -0.6, 0.6, 0.6], atol=0.04)
    assert centred(ddpm.inpaint(model, grey, LEFT, 4, labels=1)[:, LEFT]).mean() == pytest.approx(0.6, abs=0.02)


def test_the_commands_read_images_as_training_does(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, image in zip(("in/a.png", "in/b c.jpg"), random_images(2, (40, 60, 3)), strict=True):
        Image.fromarray(image).save(name)
    Image.fromarray(np.broadcast_to(np.arange(60) < 25, (40, 60))).save("mask.png")
    seen, flags = ddpm.prepare("in", image_size=8).read([0, 1]), [f"--ckpt={tiny_run}", "--steps=3"]
    assert run(["inpaint", "in/a.png", "in/b c.jpg", "--mask=mask.png", *flags, "--out=a.npz"]) == 0
    painted = np.load("a.npz")["arr_0"]
    np.testing.assert_array_equal(painted[:, :, 3:], seen[:, :, 3:])
    assert (painted[:, :, :3] != seen[:, :, :3]).mean() > 0.9
    assert run(["vary", *flags, "in", "--num=3"]) == run(["interpolate", *flags, "in/a.png", "in/b c.jpg"]) == 0
    assert (Image.open("varied.png").size, Image.open("interpolated.png").size) == ((28, 18), (88, 8))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: ddpm.vary(model, "nowhere.png"), "no file 'nowhere.png'"),
        (lambda model: ddpm.vary(model, []), "no input image"),
        (lambda model: ddpm.vary(model, normal(8, 8, 3)), "uint8"),
        (lambda model: ddpm.vary(model, typical(1), 1.5), "at most 1"),
        (lambda model: ddpm.vary(model, typical(1), num=10**7), "over the limit"),
        (lambda model: ddpm.inpaint(model, typical(1), LEFT.astype(np.uint8)), "all black"),
        (lambda model: ddpm.inpaint(model, typical(1), typical(1)), "mostly grey"),
        (lambda model: ddpm.inpaint(model, typical(3), [LEFT, LEFT]), "2 masks for 3 images"),
        (lambda model: ddpm.interpolate(model, typical(2), typical(1)), "two images, not 3"),
        (lambda model: ddpm.interpolate(model, *typical(2), time=1000), "from 1 to 999"),
        (lambda model: ddpm.progression(model, 1, 30), "`frames` must be a whole number from 1 to 20"),
    ],
)
def test_bad_requests(model, edit, message):
    with pytest.raises(ddpm.UserError, match=message):
        edit(model)


@pytest.mark.slow
def test_the_hub_model_returns_real_images_from_their_inversion():
    model, images = ddpm.load(HUB_MODEL), np.load(shared("reference/cifar10_test_100.npz"))["images"][:4]
    returned = ddpm.sample(model, noise=ddpm.invert(model, images), sampler="adams", steps=60, grid="logsnr")
    errors = np.sqrt(np.square(returned - images.astype(float)).mean(axis=(1, 2, 3)))
    print(errors.round(2))
    assert errors.max() < 3


def test_a_variation_is_not_made_with_the_noise_that_drew_the_image():
    """That noise is the image's own pattern, so adding it would raise the contrast."""
    model = gaussian_model()
    images = ddpm.sample(model, 16, seed=0)
    assert ddpm.vary(model, images, 0.2, seed=0).std() == pytest.approx(images.std(), rel=0.08)


def test_no_edit_reuses_the_noise_that_made_its_input(model):
    sampled = ddpm.sample(model, 16, "ancestral", 10)
    painted = ddpm.inpaint(model, sampled, LEFT, steps=10, visits=1)
    assert abs(correlation(painted[:, LEFT], sampled[:, LEFT])) < 0.08
    once = ddpm.vary(model, typical(16), 0.2)
    assert centred(ddpm.vary(model, once, 0.2)).std() == pytest.approx(SPREAD, rel=0.08)


def test_a_mask_must_have_its_images_proportions(model, tmp_path):
    wide = random_images(1, (40, 60, 3))
    Image.fromarray(wide[0]).save(tmp_path / "a.png")
    for images in (wide, tmp_path / "a.png", tmp_path):
        with pytest.raises(ddpm.UserError, match="mask is 8x8 and its image is 40x60"):
            ddpm.inpaint(model, images, LEFT, steps=2)
    painted = ddpm.inpaint(model, tmp_path, np.broadcast_to(np.arange(20) < 10, (13, 20)), steps=2)
    np.testing.assert_array_equal(painted[0, :, 5:], ddpm.prepare(wide, image_size=8).read([0])[0, :, 5:])
