"""Deep values, label maps and channels: from files, through a model, and back to files."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import gaussian_model, normal, random_images, shared, tiny_config, write_folder

import ddpm
from ddpm.data.codec import codec_for
from ddpm.data.opening import training_images
from ddpm.data.values import Values

CT = np.clip(500 + 400 * normal(24, 8, 8, 1), -1000, 2000).astype(np.int16)
CT[0, 0, :2, 0] = -1000, 2000


def read(source, **options):
    images = ddpm.prepare(source, **options)
    return images.read(range(images.count))


def write_tiffs(folder, images, first=0):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images, first):
        tifffile.imwrite(folder / f"{number:03}.tif", image.squeeze())
    return folder


def test_the_reported_inputs(tmp_path):
    subprocess.run([sys.executable, shared("inputs/make_reported_inputs.py"), tmp_path], check=True)
    expected = np.load(tmp_path / "expected.npz")
    for case in (name for name in expected if not name.endswith(".labels")):
        out = tmp_path / f"{case}.npz"
        images = ddpm.prepare(tmp_path / case, out, image_size=32, channels=4 if case == "sprites" else None)
        np.testing.assert_array_equal(np.load(out)["arr_0"], expected[case], case, strict=True)
        if f"{case}.labels" in expected:
            assert [images.classes[label] for label in images.labels] == expected[f"{case}.labels"].tolist()


def test_the_type_and_range_come_from_the_whole_set(tmp_path):
    """The first hundred files say otherwise."""
    write_tiffs(tmp_path, np.abs(CT[np.arange(100) % 24]).astype(np.uint16) // 2)
    images = ddpm.prepare(write_tiffs(tmp_path, CT[:1], 100))
    assert images.values == ("int16", (-1000, 2000), ()) and "int16 values from -1000 to 2000" in images.summary()
    np.testing.assert_array_equal(images.read([100]), CT[:1])


def test_one_late_colour_picture_makes_a_set_colour(tmp_path):
    for number, image in enumerate(random_images(70, (8, 8, 1))):
        Image.fromarray(image[..., 0]).convert("RGB").save(tmp_path / f"{number:02}.png")
    np.testing.assert_array_equal(read(tmp_path), random_images(70, (8, 8, 1)))
    colour = write_folder(tmp_path, ["last.png"])
    np.testing.assert_array_equal(read(tmp_path)[-1:], colour)


def test_the_majority_decides_between_8_bits_and_more(tmp_path):
    deep = (CT + 1000).astype(np.uint16) * 20
    pictures = write_folder(write_tiffs(tmp_path, deep[:2]), ["a.png", "b.png", "c.png"])
    np.testing.assert_array_equal(read(tmp_path), [*np.rint(deep[:2] / 257).repeat(3, 3), *pictures])
    assert "2 deeper image(s)" in ddpm.prepare(tmp_path).summary()
    images = ddpm.prepare(write_tiffs(tmp_path, deep[:3]))  # one preview for each
    np.testing.assert_array_equal(images.read(range(images.count)), deep[:3], strict=True)
    assert len(images.skipped) == 3 and "8-bit" in images.skipped[0][1]


def test_channels_of_very_different_scales_get_their_own_ranges():
    alike = np.concatenate([CT, CT // 2], axis=3)
    assert ddpm.prepare(alike).values.range == (-1000, 2000)
    assert ddpm.prepare(alike * [1, 0.001]).values.range == ((-1000, 2000), (-0.5, 1))


def test_nan_is_reported_with_its_file(tmp_path):
    images = CT.astype(np.float32)
    images[3, 1, 1] = np.inf
    assert [name for name, why in ddpm.prepare(write_tiffs(tmp_path, images)).skipped if "NaN" in why] == ["003.tif"]
    np.save(tmp_path / "all.npy", images)
    with pytest.raises(ddpm.UserError, match=r"Image 3 of .*all.npy' holds NaN"):
        ddpm.prepare(tmp_path / "all.npy")


def test_deep_values_are_resized_as_pictures_are_but_never_overshoot():
    pictures = random_images(3, (40, 60, 1))
    deep = read(pictures.astype(np.float32) * 100 - 7, image_size=12)
    np.testing.assert_allclose((deep + 7) / 100, read(pictures, image_size=12), atol=1.1)
    edge = np.where(np.arange(9) < 4, 0.5, 3.5) * np.ones((1, 9, 1))
    assert ddpm.prepare(edge, image_size=30).values.range == (0.5, 3.5)


@pytest.mark.parametrize("levels", [(0, 1), (0, 1, 2, 255), (3, 700, 701), tuple(range(40))])
def test_label_maps_are_never_interpolated(levels):
    regions = np.random.default_rng(0).choice(levels, (30, 4, 4)).repeat(10, 1).repeat(10, 2)
    images = ddpm.prepare(regions, image_size=7)
    assert images.values.levels == levels and set(np.unique(images.read(range(30)))) <= set(levels)


def test_dark_pictures_and_line_art_are_no_label_maps():
    assert ddpm.prepare(random_images(4, (20, 20, 1)) // 8).values == Values()
    assert ddpm.prepare(random_images(4, (20, 20, 1)) // 128 * 255, image_size=10).values == Values()


@given(st.integers(-(2**15), 2**15 - 2), st.integers(1, 2**16))
def test_a_codec_gives_back_every_whole_value(low, span):
    values = np.arange(low, min(low + span, 2**15 - 1) + 1).astype(np.int16).reshape(1, 1, -1, 1)
    codec = codec_for(tiny_config({"data.dtype": "int16", "data.range": [low, int(values.max())]}).data)
    x = codec.encode(values).numpy()
    assert (x.min(), x.max()) == pytest.approx((-1, 1), abs=1e-6)
    np.testing.assert_array_equal(codec.decode(x), values, strict=True)


def test_labels_lie_evenly_over_the_networks_range():
    codec = codec_for(tiny_config({"data.levels": [0, 1, 255]}).data)
    np.testing.assert_array_equal(codec.encode(np.array([0, 1, 255], np.uint8)), [-1, 0, 1])
    np.testing.assert_array_equal(codec.decode(np.float32([-3, -0.6, -0.4, 0.4, 0.6])), [0, 0, 1, 1, 255])


@pytest.fixture(scope="module")
def ct_model():
    """Its samples are exactly N(500, 375^2)."""
    return gaussian_model({"data": {"image_size": 8, "channels": 1, "dtype": "int16", "range": [-1000, 2000]}})


def test_results_come_in_the_datas_type_and_units(ct_model, tmp_path):
    samples = ddpm.sample(ct_model, 200)
    assert samples.dtype == np.int16 and len(np.unique(samples)) > 1500
    assert (samples.mean(), samples.std()) == pytest.approx((500, 375), abs=15)
    for name in ("a.npz", "folder", "folder", "grid.png", "a.gif"):
        ddpm.save_samples(ct_model, tmp_path / name, 200, overwrite=True)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], samples, strict=True)
    np.testing.assert_array_equal(read(tmp_path / "folder"), samples, strict=True)
    shown = np.asarray(Image.open(tmp_path / "grid.png"))[:8, :8]
    np.testing.assert_allclose(shown, (samples[0, ..., 0] + 1000.0) * 255 / 3000, atol=0.51)


def test_edits_take_and_keep_the_datas_units(ct_model, tmp_path):
    mask = np.arange(64).reshape(8, 8) >= 32
    np.save(tmp_path / "one.npy", CT[1, ..., 0])
    for image in (CT[1], write_tiffs(tmp_path, CT) / "001.tif", tmp_path / "one.npy"):
        np.testing.assert_array_equal(ddpm.inpaint(ct_model, image, mask, steps=4)[0, :4], CT[1, :4], strict=True)
    np.testing.assert_array_equal(ddpm.inpaint(ct_model, CT[1] + 3000, mask, steps=4)[0, :4], CT[1, :4] + 3000)
    with pytest.raises(ddpm.UserError, match="8-bit"):
        ddpm.vary(ct_model, random_images(1, (8, 8, 1)))


def test_metrics_see_deep_values_as_pictures_or_refuse_them(ct_model, small_inception):
    options, samples = {"metrics": "fid,nearest", "features": small_inception}, ddpm.sample(ct_model, 30)
    deep = ddpm.evaluate(ct_model, reference=CT, num=30, **options)
    views = ddpm.evaluate(samples=ct_model.view(samples), reference=ct_model.view(CT), **options)
    given = ddpm.evaluate(samples=samples, reference=CT, **options)
    for other in (views, given):
        assert (other["fid"], other["nearest"]) == pytest.approx((deep["fid"], deep["nearest"]))
    assert any("-1000 to 2000 were scaled" in note for note in deep["notes"])
    with pytest.raises(ddpm.UserError, match="bpd is defined for 8-bit"):
        ddpm.evaluate(ct_model, "bpd", CT)


def test_a_run_stores_its_window_and_keeps_to_it(tmp_path, capsys):
    folder, window = write_tiffs(tmp_path / "ct", CT), {"data.range": [0, 900], "train.sample_every": 6}
    ddpm.train(tiny_config(window), tmp_path / "run", data=folder)
    assert "8x8x1, int16 values from 0 to 900" in capsys.readouterr().err
    model = ddpm.train(tiny_config(), tmp_path / "run", data=folder)
    assert model.codec.values == ("int16", (0, 900), ()) and set(np.unique(ddpm.sample(model, 4))) <= set(range(901))
    with pytest.raises(ddpm.UserError, match=r"data\.range was"):
        ddpm.train(tiny_config({"data.range": [0, 800]}), tmp_path / "run", data=folder)
    with pytest.raises(ddpm.UserError, match="can't express images of int16"):
        ddpm.export(model, tmp_path / "out", "diffusers")


def test_transparency_is_written(tmp_path):
    model = gaussian_model({"data.channels": 4})
    ddpm.save_samples(model, tmp_path / "out", 3)
    np.testing.assert_array_equal(read(tmp_path / "out", channels=4), ddpm.sample(model, 3))


@pytest.mark.parametrize("wrong", [5, [3, 1], [1, 2, 3], [[0, 1], [0, 1]], [0, ".inf"]])
def test_a_wrong_range_is_explained(wrong):
    with pytest.raises(ddpm.UserError, match=r"data\.range"):
        tiny_config({"data.range": wrong, "data.channels": 3})


def test_given_levels_read_a_palettes_indices_and_must_cover_the_data(tmp_path):
    labels = random_images(1, (8, 8)) % 3
    image = Image.fromarray(labels[0]).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(tmp_path / "a.png")
    data = tiny_config({"data.source": str(tmp_path), "data.levels": [0, 1, 2]}).data
    np.testing.assert_array_equal(training_images(data).read([0]), labels[..., None])
    with pytest.raises(ddpm.UserError, match="such as 2"):
        training_images(data.model_copy(update={"levels": (0, 1)}))
