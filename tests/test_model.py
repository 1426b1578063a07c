"""The diffusion mathematics against the authors' code, with the network's output fixed."""

import numpy as np
import pytest
import tensorflow as tf
from support import model_with_network, normal, random_model, reference, tiny_config

from ddpm import UserError
from ddpm.data.codec import from_pixels
from ddpm.diffusion.bound import prior_term
from ddpm.diffusion.process import add_noise
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import apply_row, rows

EXPECTED = reference("process")
X0, T, NOISE = from_pixels(EXPECTED["images"]), tf.constant(EXPECTED["t"]), tf.constant(EXPECTED["noise"])
MEANS, VARIANCES = ["eps", "xstart", "xprev"], ["fixedlarge", "fixedsmall", "learned"]


def fixed_model(mean, variance, loss="kl"):
    output = EXPECTED[f"{mean}.output"]
    if variance == "learned":
        output = np.concatenate([output, EXPECTED["log_variance"]], axis=-1)
    settings = {"diffusion.prediction": mean, "diffusion.variance": variance, "diffusion.loss": loss}
    return model_with_network(tiny_config(settings), lambda x, t: tf.constant(output))


def test_forward_process_and_prior():
    schedule = fixed_model("eps", "fixedlarge").schedule
    np.testing.assert_allclose(add_noise(schedule, X0, T, NOISE), EXPECTED["x_t"], atol=1e-6)
    np.testing.assert_allclose(prior_term(schedule, X0), EXPECTED["prior_bpd"], atol=1e-7)


@pytest.mark.parametrize("mean", MEANS)
def test_squared_error(mean):
    loss = fixed_model(mean, "fixedlarge", "mse").training_loss(X0, T, NOISE)
    np.testing.assert_allclose(loss, EXPECTED[f"{mean}.loss_mse"], rtol=1e-4)


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("variance", VARIANCES)
def test_bound_and_reverse_step(mean, variance):
    model, prefix = fixed_model(mean, variance), f"{mean}.{variance}"
    np.testing.assert_allclose(model.training_loss(X0, T, NOISE), EXPECTED[f"{prefix}.loss_kl"], 1e-3, 1e-6)
    np.testing.assert_allclose(model.bound_term(X0, T, NOISE)[0], EXPECTED[f"{prefix}.bpd_term"], 1e-3, 1e-6)

    x = tf.constant(EXPECTED["x_t"])
    # From a predicted mean at late t, x0 is a difference of near-equal numbers divided by 1e-4.
    tolerance = 2e-3 if mean == "xprev" else 1e-4
    np.testing.assert_allclose(np.clip(model(x, T).x0, -1, 1), EXPECTED[f"{prefix}.x0"], atol=tolerance)
    table = rows(make_plan(model, "ancestral"))
    for index, t in enumerate(EXPECTED["t"]):
        stepped, _ = apply_row(model, table.at(999 - t), x, tf.zeros([6, 1, 8, 8, 3]), EXPECTED["z"])
        np.testing.assert_allclose(stepped[index], EXPECTED[f"{prefix}.x_prev"][index], atol=1e-5)


def test_velocity_is_salimans_and_hos():
    model = random_model(tiny_config({"diffusion.prediction": "v"}))
    signal, noise = (table[EXPECTED["t"], None, None, None] for table in (model.schedule.alpha, model.schedule.sigma))
    velocity = model.parameterisation.target(X0, NOISE, T)
    np.testing.assert_allclose(velocity, signal * NOISE.numpy() - noise * X0.numpy(), atol=1e-6)
    np.testing.assert_allclose(model.parameterisation.x0(velocity, EXPECTED["x_t"], T), X0, atol=1e-5)


def test_weights_must_match_exactly():
    model = random_model(tiny_config())
    good = {name: weight.numpy() for name, weight in model.unet.named_weights().items()}
    without = {name: value for name, value in good.items() if name != "conv_in.bias"}
    for weights, message in [
        (without, "1 missing, such as 'conv_in.bias'"),
        (good | {"extra": normal(1)}, "1 unused"),
        (good | {"conv_in.bias": normal(9)}, "1 of another shape"),
    ]:
        with pytest.raises(UserError, match=message):
            model.assign_weights(weights)


@pytest.mark.parametrize(
    ("prediction", "divisor"), [("xstart", lambda snr: 1), ("eps", lambda snr: snr), ("v", lambda snr: snr + 1)]
)
def test_min_snr_weights_are_the_papers(prediction, divisor):
    plain, weighted = (
        random_model(tiny_config({"diffusion.prediction": prediction, "train.min_snr": gamma})) for gamma in (None, 5)
    )
    snr = np.exp(plain.schedule.log_snr[EXPECTED["t"]])
    ratio = weighted.training_loss(X0, T, NOISE) / plain.training_loss(X0, T, NOISE)
    np.testing.assert_allclose(ratio, np.minimum(snr, 5) / divisor(snr), rtol=1e-4)


def test_the_hybrid_loss_trains_the_mean_by_squared_error_and_the_variance_by_the_bound():
    output = tf.Variable(np.concatenate([EXPECTED["eps.output"], EXPECTED["log_variance"]], axis=-1))
    model = model_with_network(
        tiny_config({"diffusion.variance": "learned", "diffusion.loss": "hybrid"}), lambda x, t: output + 0
    )
    with tf.GradientTape() as tape:
        loss = model.training_loss(X0, T, NOISE)
    np.testing.assert_allclose(loss, EXPECTED["eps.loss_mse"] + EXPECTED["eps.learned.loss_kl"], rtol=1e-3)
    on_mean, on_variance = np.split(tape.gradient(loss, output).numpy(), 2, axis=-1)
    np.testing.assert_allclose(on_mean, 2 * (EXPECTED["eps.output"] - NOISE) / X0[0].numpy().size, atol=1e-7)
    assert np.abs(on_variance).max() > 1e-4


@pytest.mark.parametrize(("place", "same_as"), [(-1, "fixedsmall"), (1, "fixedlarge")])
def test_a_learned_range_runs_between_the_two_fixed_variances(place, same_as):
    config = tiny_config({"diffusion.variance": "learned_range", "diffusion.loss": "hybrid"})
    model, t = model_with_network(config, lambda x, t: tf.concat([x, 0 * x + place], -1)), tf.maximum(T, 1)
    expected = fixed_model("eps", same_as, "mse")(X0, t).log_variance
    np.testing.assert_allclose(model(X0, t).log_variance, expected + 0 * X0, rtol=1e-5)
