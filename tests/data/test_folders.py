import errno
import io
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import random_images, shared

import ddpm
from ddpm.data import folders
from ddpm.io import files

IMAGES = random_images(6)


def fill(root, names):
    for name, image in zip(names, IMAGES, strict=False):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        files.write(os.path.join(root, name), file.getvalue())
    return root


def everything(images):
    return images.read(range(images.count))


def test_the_example_folder(tmp_path):
    subprocess.run([sys.executable, shared("inputs/make_image_folder.py"), tmp_path], check=True)
    images = ddpm.prepare(tmp_path / "images", tmp_path / "out.npz", image_size=32, channels=3)
    expected, written = np.load(tmp_path / "expected.npz"), np.load(tmp_path / "out.npz")["arr_0"]
    for name, right, actual in zip(expected["names"], expected["images"], written, strict=True):
        assert np.abs(actual.astype(int) - right).mean() < 6, name
    assert [name for name, _ in images.skipped] == ["broken_cut_short.jpg", "broken_empty.png"]


@pytest.mark.parametrize("place", ["folder", "zip", "url"])
def test_class_folders_give_labels_and_litter_is_ignored(tmp_path, place):
    names = ["pets/cat/a.png", "pets/cat/deep/b.PNG", "pets/dog/no_extension", "pets/dog/é [1]*.png"]
    root = fill("ram://classes" if place == "url" else tmp_path / "data", names)
    fill(root, ["pets/.hidden/a.png", "__MACOSX/pets/a.png", "pets/cat/._a.png", "pets/@eaDir/a.png"])
    for name in ("README.txt", "pets/cat/Thumbs.db", "pets/dog/broken.jpg", "pets/dog/phone.HEIC"):
        files.write(os.path.join(root, name), b"no picture")
    images = ddpm.prepare(shutil.make_archive(tmp_path / "all", "zip", root) if place == "zip" else root)
    np.testing.assert_array_equal(everything(images), IMAGES[:4])
    assert (images.classes, images.labels.tolist()) == (["cat", "dog"], [0, 0, 1, 1])
    assert [name for name, _ in images.skipped] == ["pets/dog/broken.jpg", "pets/dog/phone.HEIC"]


def test_an_image_outside_the_class_folders_means_no_labels(tmp_path):
    assert ddpm.prepare(fill(tmp_path, ["a/1.png", "b/2.png", "3.png"])).labels is None


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = fill(tmp_path / "root", ["a.png"])
    (root / "more").symlink_to(fill(tmp_path / "elsewhere", ["b.png", "c.png"]))
    (root / "more" / "loop").symlink_to(root)
    (root / "gone.png").symlink_to(tmp_path / "nowhere")
    images = ddpm.prepare(root)
    assert (images.count, [name for name, _ in images.skipped]) == (3, ["gone.png"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_any_bytes_in_a_name_stay_text(tmp_path):
    fill(tmp_path, [os.fsdecode(b"caf\xe9.png")])
    (tmp_path / "\x1b[2J\n.png").touch()
    images = ddpm.prepare(tmp_path)
    assert images.count == 1 and "\x1b" not in images.summary() and "\\x1b[2J" in images.summary()


def test_files_are_decoded_once_and_changes_are_noticed(tmp_path, monkeypatch):
    first = ddpm.prepare(fill(tmp_path, ["a.png", "b.png"]))
    with monkeypatch.context() as patch:
        patch.delattr(folders, "decode_all")
        assert ddpm.prepare(tmp_path).digest == first.digest
    fill(tmp_path, ["b.png", "a.png"])
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path)), IMAGES[[1, 0]])
    np.testing.assert_array_equal(everything(first), IMAGES[:2])
    (tmp_path / "a.png").unlink()
    assert ddpm.prepare(tmp_path).count == 1


def test_nothing_to_read(tmp_path):
    with pytest.raises(ddpm.UserError, match="no file or folder"):
        ddpm.prepare(tmp_path / "missing")
    (tmp_path / "a.png").touch()
    with pytest.raises(ddpm.UserError, match=r"no readable image.*a\.png"):
        ddpm.prepare(tmp_path)


def test_mixed_sizes_need_a_size(tmp_path):
    Image.new("RGB", (20, 30)).save(fill(tmp_path, ["a.png"]) / "b.png")
    with pytest.raises(ddpm.UserError, match="differ in shape"):
        ddpm.prepare(tmp_path)


def test_train_and_test_folders_are_splits(tmp_path):
    fill(tmp_path, ["test/cat/a.png", "train/cat/a.png", "train/dog/a.png"])
    images = ddpm.prepare(tmp_path)
    assert (images.count, images.classes, images.split) == (2, ["cat", "dog"], "train")
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path, split="test")), IMAGES[:1])
    for source, split in ((tmp_path, "val"), (tmp_path / "train", "test")):
        with pytest.raises(ddpm.UserError, match=f"no .*'{split}'"):
            ddpm.prepare(source, split=split)


def test_a_failing_disk_is_not_taken_for_a_broken_image(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    fill(tmp_path, ["a.png", "b.png"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Image, "open", fail)
        ddpm.prepare(tmp_path)
    assert ddpm.prepare(tmp_path).count == 2


def test_a_stray_picture_does_not_join_the_splits(tmp_path):
    fill(tmp_path, ["set/train/cat/a.png", "set/train/dog/a.png", "set/test/cat/a.png", "set/preview.png", "logo.png"])
    images = ddpm.prepare(tmp_path)
    np.testing.assert_array_equal(everything(images), IMAGES[:2])
    assert (images.classes, [name for name, _ in images.skipped]) == (["cat", "dog"], ["logo.png", "set/preview.png"])


@pytest.mark.parametrize(
    "names",
    [
        ["Training/cat/a.png", "Training/dog/a.png", "Test/cat/a.png"],
        ["train/cat/a.png", "train/dog/a.png", "test/cat/a.png", "docs/logo.png"],
        ["cat/train/a.png", "dog/train/a.png", "cat/testing/a.png"],
    ],
)
def test_the_usual_layouts_keep_test_images_out_of_training(tmp_path, names):
    images = ddpm.prepare(fill(tmp_path, names))
    np.testing.assert_array_equal(everything(images), IMAGES[:2])
    assert (images.classes, [name for name, _ in images.skipped]) == (["cat", "dog"], names[3:])
    np.testing.assert_array_equal(everything(ddpm.prepare(tmp_path, split="test")), IMAGES[2:3])


def test_a_train_may_be_a_vehicle(tmp_path):
    assert ddpm.prepare(fill(tmp_path, ["bus/a.png", "train/a.png"])).classes == ["bus", "train"]


def test_splits_that_hold_few_of_the_images_are_ambiguous(tmp_path):
    with pytest.raises(ddpm.UserError, match=r"'ml/test'.*'a\.png'"):
        ddpm.prepare(fill(tmp_path, ["a.png", "b.png", "c.png", "ml/train/a.png", "ml/test/a.png"]))
