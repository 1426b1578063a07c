import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, random_model, tiny_config

from ddpm import load_config
from ddpm.networks.unet import UNet


@pytest.mark.parametrize(
    ("preset", "count"), [("cifar10", 35_746_307), ("celebahq256", 113_673_219), ("lsun_bedroom_large", 255_677_955)]
)
def test_parameter_counts_are_the_papers(preset, count):
    unet = UNet(load_config(preset).model, 3, 3)
    assert unet.count_params() == sum(np.prod(weight.shape) for weight in unet.named_weights().values()) == count


@pytest.mark.parametrize(
    "settings",
    [
        {"data.image_size": 28, "data.channels": 1, "model.multipliers": [1, 2, 2, 2]},
        {"data.image_size": [9, 22], "model.multipliers": [1, 1.5, 2], "model.attention_levels": [0, 2]},
        {"data.image_size": [12, 20], "data.channels": 5, "model.block_size": 2, "model.multipliers": [1, 2]},
        {"model.width": 7, "model.blocks": 3},
    ],
)
def test_any_shape_works_and_examples_stay_apart(settings):
    config = tiny_config(settings)
    unet, x = random_model(config).unet, normal(3, *config.data.shape)
    output = unet(x, [0, 500, 999]).numpy()
    assert output.shape == x.shape
    assert_close(unet(x[1:2], [500]), output[1:2], 1e-5)


def test_a_narrow_network_still_sees_the_time():
    unet, x = random_model(tiny_config({"model.width": 32})).unet, normal(1, 8, 8, 3)
    assert np.abs(unet(x, [10]) - unet(x, [900])).mean() > 0.01


def test_initial_weights_follow_the_paper_and_the_seed():
    config = load_config("quickstart").model
    first, again, other = (UNet(config, 1, 1, seed).named_weights() for seed in (0, 0, 1))
    kernel = first["down.1.0.conv1.kernel"].numpy()
    assert kernel.var() == pytest.approx(1 / (9 * (32 + 64) / 2), rel=0.03)
    assert 0 < np.abs(first["conv_out.kernel"]).max() < 1e-5
    np.testing.assert_array_equal(kernel, again["down.1.0.conv1.kernel"])
    assert (kernel != other["down.1.0.conv1.kernel"].numpy()).any()
    assert (first["middle.0.conv1.kernel"].numpy() != first["middle.1.conv1.kernel"].numpy()).any()


def test_dropout_is_off_without_a_key_and_follows_the_key():
    unet, x = random_model(tiny_config()).unet, normal(1, 8, 8, 3)
    plain, first, again, other = (
        unet(x, [5], key and tf.constant(key, tf.int64)) for key in (None, [0, 1], [0, 1], [0, 2])
    )
    np.testing.assert_array_equal(plain, unet(x, [5]))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - plain).max() > 0.01 and np.abs(first - other).max() > 0.01
