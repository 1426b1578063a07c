import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gaussian_model, interrupt_batch, model_with_network, normal, random_model, tiny_config

import ddpm
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Job, executor_for, generate, solve
from ddpm.sampling.plan import Plan


def draw(model, count, sampler, steps, noise=None):
    return solve(model, Job(make_plan(model, sampler, steps), count, start=noise))


@pytest.mark.parametrize("prediction", ["eps", "xstart", "xprev", "v"])
def test_samplers_reach_a_known_distribution(prediction):
    model = gaussian_model({"diffusion.prediction": prediction, "diffusion.schedule": "cosine"})
    for sampler, steps in [("ancestral", 250), ("ddim", 100)]:
        samples = draw(model, 32, sampler, steps)
        assert samples.std() == pytest.approx(0.25, rel=0.06)
        assert abs(samples.mean()) < 0.01


def test_ddim_recomputes_the_noise_from_the_clipped_image():
    model = model_with_network(tiny_config({"diffusion.prediction": "xstart"}), lambda x, t: 1.5 * x)
    signal, noise, x = model.schedule.alpha, model.schedule.sigma, normal(2, 8, 8, 3)
    x0 = np.clip(1.5 * x, -1, 1)
    halfway = signal[499] * x0 + noise[499] * (x - signal[999] * x0) / noise[999]
    np.testing.assert_allclose(draw(model, 2, "ddim", 2, x), np.clip(1.5 * halfway, -1, 1), atol=1e-5)


def test_a_sample_depends_only_on_its_seed_and_number():
    config = tiny_config({"diffusion.prediction": "v"})
    one, four = random_model(config), random_model(config, ddpm.strategy(cpu_replicas=4))
    expected = draw(one, 7, "ancestral", 4)
    np.testing.assert_allclose(draw(one, 2, "ancestral", 4), expected[:2], atol=1e-4)
    np.testing.assert_allclose(draw(four, 7, "ancestral", 4), expected, atol=1e-4)
    assert len(np.unique(expected.reshape(7, -1), axis=0)) == 7
    assert (ddpm.sample(one, 2, steps=4, seed=1) != ddpm.sample(one, 2, steps=4, seed=2)).any()


def test_other_step_counts_and_a_short_last_batch_share_one_trace():
    model = gaussian_model()
    for steps in (2, 3, 9):
        assert ddpm.sample(model, 301, "adams", steps).shape == (301, 8, 8, 3)
    assert executor_for(model).advance.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_pixels_are_an_error(bad, tmp_path):
    model = model_with_network(tiny_config(), lambda x, t: x + tf.where(t > 700, bad, 0.0)[:, None, None, None])
    with pytest.raises(ddpm.NumericalError, match="non-finite"):
        ddpm.save_samples(model, tmp_path / "out.npz", 2, steps=3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num": 0}, "from 1 to"),
        ({"steps": 1001}, "can't exceed diffusion.timesteps"),
        ({"sampler": "dim"}, "Did you mean 'ddim'"),
        ({"seed": -1}, "`seed` must be"),
        ({"num": 2, "noise": normal(2, 3, 8, 8)}, r"shape \(2, 8, 8, 3\)"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.sample(gaussian_model(), **options)


def test_kernels_kept_between_calls_follow_the_weights():
    model = random_model(
        tiny_config({"model.width": 96, "model.multipliers": [1, 1], "diffusion.prediction": "xstart"})
    )
    x, plan = normal(4, 8, 8, 3), Plan("x0", np.array([500]), np.zeros(1), np.ones((1, 1)), np.zeros(1))
    for count in (1, 4, 4):  # the larger batch keeps more kernels
        assert_close(solve(model, Job(plan, count, start=x)), model.unet(x[:count], [500] * count).numpy(), 1e-4)
        model.set_weights([0.7 * weight for weight in model.get_weights()])
    assert [36, 96, 96] in [derived.shape for derived in executor_for(model).precomputed.derived]


def test_interrupted_sampling_continues(tmp_path, monkeypatch, capsys):
    model = gaussian_model()
    interrupt_batch(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        ddpm.save_samples(model, tmp_path / "a.npz", 600, "dpm_sde", 3)
    ddpm.save_samples(model, tmp_path / "a.npz", 600, "dpm_sde", 3)
    assert "Continuing from 400 of 600" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], ddpm.sample(model, 600, "dpm_sde", 3))


def test_the_batch_size_changes_only_how_many_go_at_once(tiny_run):
    whole, small = ddpm.load(tiny_run), ddpm.load(tiny_run, batch_size=2)
    batches = list(generate(small, Job(make_plan(small, "dpm_sde", 3), 5)))
    assert [len(batch) for batch in batches] == [2, 2, 1]
    assert_close(np.concatenate(batches), draw(whole, 5, "dpm_sde", 3), 1e-4)
