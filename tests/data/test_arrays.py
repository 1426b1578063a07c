import gzip
import struct

import numpy as np
import pytest
from support import random_images

import ddpm
from ddpm.data.opening import PACKAGED, load_images
from ddpm.data.targets import Target

IMAGES = random_images(300, (6, 9, 3))


def read(path, **options):
    images = ddpm.prepare(path, **options)
    return images.read(range(images.count))


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        np.asfortranarray(IMAGES),
        IMAGES / 255,
        (IMAGES / 127.5 - 1).astype(np.float32),
        IMAGES.astype(np.float16),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16) * 257,
    ],
)
def test_layouts_and_ranges(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    expected = stored.transpose(0, 2, 3, 1) if stored.shape[1] == 3 else stored
    dtype = {"f": np.float32, "i": np.uint8}.get(stored.dtype.kind, stored.dtype)
    np.testing.assert_array_equal(read(tmp_path / "a.npy"), expected.astype(dtype), strict=True)
    np.testing.assert_array_equal(as_pictures(tmp_path / "a.npy"), IMAGES, strict=True)


def as_pictures(path):
    images = load_images(path, Target(dtype="uint8"))
    return images.read(range(images.count))


def test_grey_and_many_channels(tmp_path):
    np.save(tmp_path / "grey.npy", IMAGES[..., 0])
    np.testing.assert_array_equal(read(tmp_path / "grey.npy"), IMAGES[..., :1])
    np.testing.assert_array_equal(read(tmp_path / "grey.npy", channels=3), IMAGES[..., [0, 0, 0]])
    bands = random_images(2, (12, 12, 7))
    np.save(tmp_path / "bands.npy", bands)
    np.testing.assert_array_equal(read(tmp_path / "bands.npy", image_size=(8, 12), channels=7), bands[:, 2:10])


@pytest.mark.parametrize("keys", [("arr_0", "arr_1"), ("images", "labels")])
@pytest.mark.parametrize("form", [lambda y: y, lambda y: y[:, None], np.eye(3).__getitem__, np.array(list("abc")).take])
def test_labels(tmp_path, keys, form):
    labels = np.arange(300) % 3
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(keys, (IMAGES, form(labels)), strict=True)))
    images = ddpm.prepare(tmp_path / "a.npz", tmp_path / "out.npz")
    assert len(images.classes) == 3
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["arr_1"], labels)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES / 50 - 2}, "run from -2 to 3.1"),
        ({"images": IMAGES / 1000 + 0.5}, "not clearly 0 to 1, -1 to 1"),
        ({"images": IMAGES / 255 - 0.05}, "not clearly 0 to 1, -1 to 1"),
        ({"images": IMAGES * np.nan}, "run from nan"),
        ({"images": IMAGES[0]}, "not clearly NHW"),
        ({"images": IMAGES.reshape(300, -1)}, "not clearly NHW"),
        ({"images": IMAGES[:0]}, "no images"),
        ({"images": IMAGES.astype(object)}, "pickled"),
        ({"images": IMAGES, "labels": [1]}, "300 images but 1 labels"),
        ({"a": IMAGES, "b": IMAGES}, "Save the images as 'images'"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ddpm.UserError, match=message):
        as_pictures(tmp_path / "a.npz")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_a_file_cut_short(tmp_path, name, save):
    save(tmp_path / name, IMAGES)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-500])
    with pytest.raises(ddpm.UserError, match="damaged"):
        read(tmp_path / name)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files_and_their_folder(tmp_path, suffix, pack):
    for split, count in (("train", 300), ("t10k", 2)):
        pixels = struct.pack(">IIII", 0x803, count, 6, 9) + IMAGES[:count, ..., 0].tobytes()
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(pixels))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(
            pack(struct.pack(">II", 0x801, count) + b"\1\0" * (count // 2))
        )
    np.testing.assert_array_equal(read(tmp_path / f"train-images-idx3-ubyte{suffix}"), IMAGES[..., :1])
    assert ddpm.prepare(tmp_path).count == 300
    assert ddpm.prepare(tmp_path, split="test").labels.tolist() == [1, 0]


def test_the_packaged_set_is_balanced_and_small():
    images = ddpm.prepare("packaged:fashion_mnist_4000")
    assert (images.shape, np.bincount(images.labels).tolist()) == ((28, 28, 1), [400] * 10)
    assert sum(path.stat().st_size for path in PACKAGED.iterdir()) < 2e6


def test_keras_archives_have_splits(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:3], y_train=[0, 0, 1], x_test=IMAGES[3:5], y_test=[1, 0])
    np.testing.assert_array_equal(read(tmp_path / "a.npz"), IMAGES[:3])
    assert ddpm.prepare(tmp_path / "a.npz", split="test").labels.tolist() == [1, 0]
