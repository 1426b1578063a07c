from typing import get_args

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import gaussian_model, normal

import ddpm
from ddpm.config import DiffusionConfig
from ddpm.config.schema import SAMPLER_NAMES, GridName
from ddpm.diffusion.schedule import Schedule
from ddpm.sampling import solvers
from ddpm.sampling.choosing import SAMPLERS, make_plan
from ddpm.sampling.executor import Job, solve
from ddpm.sampling.grids import make_grid

SPREAD = 0.25
FINE = Schedule(DiffusionConfig(timesteps=100_000))


def states(plan, denoise, x, noises=None):
    """x after each row, in float64."""
    past, result = [], []
    for i, t in enumerate(plan.t):
        past.insert(0, denoise(x, t))
        x = plan.x_coefficients[i] * x + sum(
            weight * x0 for weight, x0 in zip(plan.x0_coefficients[i], past, strict=False)
        )
        result.append(x := x + (0 if noises is None else plan.noise_coefficients[i] * noises[i]))
    return result


def deviation(t):
    """Of x_t, for Gaussian images. The ODE just rescales x by it."""
    return np.hypot(FINE.alpha[t] * SPREAD, FINE.sigma[t])


# Multistep methods begin with a first-order step, which caps their order at 2, or at 3 once it is corrected.
@pytest.mark.parametrize(
    ("name", "order"), [("ddim", 1), ("dpm2", 2), ("dpm3", 2), ("heun", 2), ("unipc", 3), ("unipc3", 3), ("adams", 3)]
)
def test_order_of_convergence(name, order):
    def error(count):
        times = np.rint(
            np.interp(np.linspace(0, 1, count) * 7.6 - 5.06, FINE.log_snr[::-1] / 2, np.arange(100_000)[::-1])
        ).astype(int)
        plan = SAMPLERS[name].solve(FINE, times, *SAMPLERS[name].options)
        x = states(plan, lambda x, t: x * FINE.alpha[t] * SPREAD**2 / deviation(t) ** 2, deviation(times[0]))
        return abs(x[-2] / deviation(times[-1]) - 1)

    assert np.log2(error(80) / error(160)) > order - 0.25
    assert error(160) < 0.02**order * 10


@pytest.mark.parametrize("schedule", ["linear", "cosine", "jsd"])
@pytest.mark.parametrize("prediction", ["eps", "xstart", "xprev", "v"])
def test_every_solver_is_sound_for_every_model(schedule, prediction):
    model, noise = (
        gaussian_model({"diffusion.schedule": schedule, "diffusion.prediction": prediction}),
        normal(16, 8, 8, 3),
    )

    def scale_error(name, grid=None):
        return abs(
            solve(model, Job(make_plan(model, name, 49, grid), 16, start=noise)).std() / (SPREAD * noise.std()) - 1
        )

    errors = {name: scale_error(name) for name in SAMPLER_NAMES if name not in ("ancestral", "dpm_sde")}
    assert max(errors, key=errors.get) == "ddim" and errors["adams"] < 0.01, errors
    assert scale_error("dpm_sde", "logsnr") < 0.1


@pytest.mark.parametrize("name", ["adams", "ddim", "dpm2", "unipc3", "heun"])
def test_starting_below_the_top_keeps_a_dark_image_on_its_path(name):
    model = gaussian_model({"diffusion.schedule": "cosine", "sample.clip": False})
    schedule, plan = model.schedule, make_plan(model, name, 5, "logistic")
    on_path = -0.9 * (schedule.alpha - schedule.sigma * schedule.alpha[-1] / schedule.sigma[-1])
    np.testing.assert_allclose(states(plan, lambda x, t: -0.9, 0.0)[:-1], on_path[plan.t[1:]], atol=1e-9)


@given(
    st.sampled_from(get_args(GridName)),
    st.sampled_from(["linear", "cosine", "const", "jsd"]),
    st.sampled_from([2, 50, 1000]),
    st.floats(0, 1),
)
def test_grids_give_the_count_of_falling_timesteps(name, schedule, timesteps, share):
    count, schedule = (
        max(1, round(share * timesteps)),
        Schedule(DiffusionConfig(schedule=schedule, timesteps=timesteps)),
    )
    times = make_grid(name, schedule, count)
    assert len(times) == count and (np.diff(times) < 0).all() and 0 <= times[-1] <= times[0] < timesteps
    for sampler in ("adams", "unipc3", "dpm3"):
        plan = SAMPLERS[sampler].solve(schedule, times[:40], *SAMPLERS[sampler].options)
        assert states(plan, lambda x, t: 0.7, 0.0)[-1] == pytest.approx(0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheduler", "settings"),
    [
        ("ddim", "DDIMScheduler", {"clip_sample": False}),
        ("dpm2", "DPMSolverMultistepScheduler", {"solver_order": 2}),
        ("dpm3", "DPMSolverMultistepScheduler", {"solver_order": 3}),
        ("dpm_sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("unipc", "UniPCMultistepScheduler", {"solver_order": 2}),
        ("unipc3", "UniPCMultistepScheduler", {"solver_order": 3}),
        ("heun", "HeunDiscreteScheduler", {}),
    ],
)
def test_agreement_with_diffusers(name, scheduler, settings):
    diffusers, torch = pytest.importorskip("diffusers"), pytest.importorskip("torch")
    schedule, noises = Schedule(DiffusionConfig()), normal(20, 1, 3, 4, 4).astype(np.float64)
    theirs = getattr(diffusers, scheduler)(beta_start=1e-4, beta_end=0.02, timestep_spacing="trailing", **settings)
    theirs.set_timesteps(10)

    def denoise(x, t):
        return np.tanh(x * schedule.alpha[t] + t / 2000)

    plan = SAMPLERS[name].solve(schedule, make_grid("uniform", schedule, 10), *SAMPLERS[name].options)
    x = torch.tensor(noises[-1] / (schedule.alpha[-1] if name == "heun" else 1))  # its x is not scaled by the signal
    for i, t in enumerate(theirs.timesteps):
        seen, at = theirs.scale_model_input(x, t).numpy(), int(t)
        eps = torch.tensor((seen - schedule.alpha[at] * denoise(seen, at)) / schedule.sigma[at])
        x = theirs.step(
            eps, t, x, **({"variance_noise": torch.tensor(noises[i])} if name == "dpm_sde" else {})
        ).prev_sample
    np.testing.assert_allclose(states(plan, denoise, noises[-1], noises)[-1], x, atol=1e-4)


def test_fixedlarge_noise_is_only_for_single_timesteps():
    schedule, times = Schedule(DiffusionConfig()), np.array([999, 998, 500])
    large, small = (
        solvers.ancestral(schedule, times, variance).noise_coefficients for variance in ("fixedlarge", "fixedsmall")
    )
    np.testing.assert_allclose(large, [0.02**0.5, small[1], 0])


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_network_that_errs_burns_no_more_pixels_than_under_ddim(schedule):
    """A briefly trained network underestimates strong noise, and x0 magnifies that by sigma."""
    model = gaussian_model({"diffusion.schedule": schedule})
    model.unet.call = lambda x, t, exact=model.unet.call, **_: 2 * tf.tanh(exact(x, t) / 2)

    def burnt(sampler):
        return np.isin(ddpm.sample(model, 32, sampler, 21), (0, 255)).mean()

    burnt_by_ddim = burnt("ddim")
    assert max(map(burnt, ["adams", "dpm2", "unipc3"])) < 1.5 * burnt_by_ddim + 0.02
    model.config = ddpm.load_config(model.config, {"sample.clip": False})
    assert burnt("adams") > 2 * burnt_by_ddim + 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "steps"), [("linear", 1000), ("cosine", 250)])
def test_a_briefly_trained_model_is_sampled_as_well_as_by_ddim(tmp_path, schedule, steps):
    small = {"model.width": 16, "model.multipliers": [1, 2], "data.image_size": 8, "train.sample_every": 0}
    brief = {"diffusion.prediction": "eps", "diffusion.schedule": schedule, "train.steps": steps}
    model = ddpm.train("quickstart", tmp_path, overrides=small | brief)
    default, ddim = (ddpm.sample(model, 256, sampler) for sampler in (None, "ddim"))
    assert (default == 255).mean() < 1.3 * (ddim == 255).mean() and default.mean() == pytest.approx(ddim.mean(), abs=2)
