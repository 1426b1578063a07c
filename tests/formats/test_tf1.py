import json
import shutil

import pytest
from support import assert_close, reference, shared

import ddpm

EXPECTED = reference("unet")


@pytest.fixture
def copy(tmp_path):
    for path in shared("reference/tf1/checkpoint").glob("model.ckpt*"):
        shutil.copyfile(path, tmp_path / path.name)
    return tmp_path


@pytest.mark.parametrize(("options", "key"), [({}, "out_ema"), ({"weights": "raw"}, "out_raw")])
def test_the_network_is_the_authors(options, key):
    model = ddpm.load(shared("reference/tf1/checkpoint"), image_size=16, **options)
    assert_close(model.unet(EXPECTED["x"], EXPECTED["t"]), EXPECTED[key], 1e-4)


@pytest.mark.parametrize("name", ["", "model.ckpt-0", "model.ckpt-0.index"])
def test_a_mirror_without_settings(copy, name):
    model = ddpm.load(copy / name, image_size=16).config.model
    assert (model.width, model.multipliers, model.blocks, model.attention_levels) == (32, (1, 2), 1, (1,))


def test_the_size_comes_from_the_data_set_or_the_user(copy):
    with pytest.raises(ddpm.UserError, match="image_size"):
        ddpm.load(copy)
    (copy / "kwargs.json").write_text(json.dumps({"dataset": "lsun", "loss_type": "noisepred", "beta_end": 0.03}))
    config = ddpm.load(copy).config
    assert (config.data.image_size, config.diffusion.variance) == ((256, 256), "fixedsmall")
    assert config.diffusion.beta_range == (1e-4, 0.03)


def test_a_download_cut_short(copy):
    (copy / "model.ckpt-0.data-00000-of-00001").write_bytes(b"0" * 1000)
    with pytest.raises(ddpm.UserError, match="fresh copy"):
        ddpm.load(copy, image_size=16)
