import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference

from ddpm.config import DiffusionConfig
from ddpm.diffusion.schedule import Schedule, make_betas

ORIGINAL = ["linear", "quad", "warmup10", "warmup50", "const", "jsd"]


@pytest.mark.parametrize("name", ORIGINAL)
def test_betas_are_the_authors(name):
    np.testing.assert_allclose(make_betas(DiffusionConfig(schedule=name)), reference("schedules")[name], rtol=1e-10)


def test_cosine_follows_its_formula():
    halfway = (np.cos(0.508 / 1.008 * np.pi / 2) / np.cos(0.008 / 1.008 * np.pi / 2)) ** 2
    assert Schedule(DiffusionConfig(schedule="cosine")).alpha_bar[499] == pytest.approx(halfway)


def test_a_given_range_is_used_as_given():
    np.testing.assert_allclose(make_betas(DiffusionConfig(timesteps=3, beta_range=(0.1, 0.3))), [0.1, 0.2, 0.3])


@given(st.sampled_from([*ORIGINAL, "cosine"]), st.integers(2, 5000))
def test_any_number_of_timesteps_ends_in_noise(name, timesteps):
    schedule = Schedule(DiffusionConfig(schedule=name, timesteps=timesteps))
    assert 0 < schedule.alpha_bar[-1] < 1e-3
    assert (np.diff(schedule.alpha_bar) < 0).all()
    assert np.isfinite(schedule.small_log_variance).all()


@given(st.integers(0, 999), st.integers(1, 1000))
def test_the_posterior_keeps_the_marginals(t, stride):
    schedule, earlier = Schedule(DiffusionConfig()), max(t - stride, -1)
    on_x, on_x0, variance = schedule.posterior(t, earlier)
    assert (on_x * schedule.alpha[t] + on_x0) ** 2 == pytest.approx(schedule.alpha_bar_at(earlier))
    assert (on_x * schedule.sigma[t]) ** 2 + variance == pytest.approx(1 - schedule.alpha_bar_at(earlier))


def test_zero_terminal_snr_keeps_the_first_level_and_the_shape():
    plain, rescaled = (Schedule(DiffusionConfig(prediction="v", zero_terminal_snr=zero)) for zero in (False, True))
    assert rescaled.alpha[0] == pytest.approx(plain.alpha[0]) and rescaled.alpha[-1] < 1e-5 < plain.alpha[-1]
    slopes = np.diff(rescaled.alpha[:-1]) / np.diff(plain.alpha[:-1])
    np.testing.assert_allclose(slopes, plain.alpha[0] / (plain.alpha[0] - plain.alpha[-1]), rtol=1e-6)
